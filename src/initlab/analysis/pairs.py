"""Test pairs of arms, and assign their verdicts."""

from dataclasses import dataclass, replace
from enum import StrEnum

from initlab.analysis import statistics
from initlab.analysis.arms import Arm
from initlab.analysis.paired import PairedDifference, estimate_paired_difference
from initlab.analysis.statistics import Estimate, WinProbability
from initlab.core.config import VerdictConfig


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    EQUIVALENT = "equivalent"
    UNDECIDED = "undecided"


REVERSED_VERDICTS = {Verdict.BETTER: Verdict.WORSE, Verdict.WORSE: Verdict.BETTER}


@dataclass(frozen=True)
class Pair:
    """The comparison of arm `a` with arm `b`. The verdict describes `a`."""

    a: Arm
    b: Arm
    p: float  # Of the U test.
    p_holm: float
    p_verdict: float  # Of the deciding test, corrected for all pairs and interim analyses.
    win_probability: Estimate  # That a network of `a` beats a network of `b`.
    difference: PairedDifference | None  # None unless the arms ran the same trials.
    interval_alpha: float  # The level of the interval of `improvement`.
    verdict: Verdict
    is_within_margin: bool
    networks_needed: int | None  # The estimated cell size that would decide an undecided pair.

    @property
    def is_different(self) -> bool:
        return self.verdict in REVERSED_VERDICTS

    @property
    def improvement(self) -> Estimate | None:
        return self.difference.compute_improvement(self.interval_alpha) if self.difference else None

    def swap_arms(self) -> "Pair":
        value, low, high = self.win_probability
        return replace(
            self,
            a=self.b,
            b=self.a,
            verdict=REVERSED_VERDICTS.get(self.verdict, self.verdict),
            win_probability=Estimate(1 - value, 1 - high, 1 - low),
            difference=self.difference.swap_arms() if self.difference else None,
        )


@dataclass(frozen=True)
class PairTest:
    """The statistics of one pair, before the correction for multiple comparisons."""

    a: Arm
    b: Arm
    u_test_p: float
    win_probability: WinProbability
    difference: PairedDifference | None
    alpha_fraction: float  # The part of alpha that the current look may spend.

    @property
    def sequential_p(self) -> float:
        """Independent samples must pass both the U test and the test of the win probability."""
        if self.difference:
            return self.difference.p_value / self.alpha_fraction
        return max(self.u_test_p, self.win_probability.p_value) / self.alpha_fraction


def compare_pairs(
    arm_pairs: list[tuple[Arm, Arm]], family_size: int, config: VerdictConfig
) -> list[Pair]:
    """`family_size` is the number of hypotheses in Holm's correction."""
    tests = [_test_pair(a, b) for a, b in arm_pairs]
    holm_p_values = statistics.apply_holm_correction([t.u_test_p for t in tests], family_size)
    verdict_p_values = statistics.apply_holm_correction(
        [t.sequential_p for t in tests], family_size
    )

    pairs = []
    for test, p_holm, p_verdict in zip(
        tests, holm_p_values.tolist(), verdict_p_values.tolist(), strict=True
    ):
        # Two fully diverged cells tie, but they are not equivalent, and more networks cannot help.
        have_both_diverged = test.a.has_all_diverged and test.b.has_all_diverged
        is_within_margin = not have_both_diverged and _is_within_margin(test, config)
        verdict = _get_direction(test) if p_verdict < config.alpha else Verdict.UNDECIDED
        if verdict == Verdict.UNDECIDED and is_within_margin:
            verdict = Verdict.EQUIVALENT
        can_be_decided = verdict == Verdict.UNDECIDED and not have_both_diverged
        pairs.append(
            Pair(
                test.a,
                test.b,
                p=test.u_test_p,
                p_holm=p_holm,
                p_verdict=p_verdict,
                win_probability=test.win_probability.compute_interval(config.alpha),
                difference=test.difference,
                interval_alpha=_get_interval_alpha(test, config),
                verdict=verdict,
                is_within_margin=is_within_margin,
                networks_needed=_estimate_size(test, family_size, config)
                if can_be_decided
                else None,
            )
        )
    return pairs


def _test_pair(a: Arm, b: Arm) -> PairTest:
    is_paired = a.cell.is_paired and b.cell.is_paired
    return PairTest(
        a,
        b,
        u_test_p=statistics.compute_mann_whitney_p(a.errors, b.errors),
        win_probability=statistics.estimate_win_probability(a.errors, b.errors),
        difference=estimate_paired_difference(a, b) if is_paired else None,
        alpha_fraction=min(
            statistics.compute_alpha_fraction(cell.looks, is_paired) for cell in (a.cell, b.cell)
        ),
    )


def _get_direction(test: PairTest) -> Verdict:
    if test.difference is None:
        return Verdict.BETTER if test.win_probability.value > 0.5 else Verdict.WORSE
    if not test.difference.is_sign_robust:
        return Verdict.UNDECIDED
    return Verdict.BETTER if test.difference.value > 0 else Verdict.WORSE


def _get_interval_alpha(test: PairTest, config: VerdictConfig) -> float:
    """With interim analyses, use a repeated confidence interval (Jennison and Turnbull, 1989).

    An ordinary 95% interval covers only about 92% if the experiment stops at a significant result.
    """
    has_fixed_size = test.a.cell.looks == test.b.cell.looks == [None]
    return config.alpha if has_fixed_size else config.alpha * test.alpha_fraction


def _is_within_margin(test: PairTest, config: VerdictConfig) -> bool:
    if test.difference:
        return test.difference.is_within_margin(config.margin, _get_interval_alpha(test, config))
    alpha = config.alpha * min(1, 2 * test.alpha_fraction)  # Two one-sided tests.
    _, low, high = test.win_probability.compute_interval(alpha)
    return 0.5 - config.margin < low and high < 0.5 + config.margin


def _estimate_size(test: PairTest, family_size: int, config: VerdictConfig) -> int:
    """Return the cell size for one more extension, rounded up to two significant digits."""
    cells = (test.a.cell, test.b.cell)
    alpha_fraction = min(
        statistics.compute_alpha_fraction([*cell.looks, None], bool(test.difference))
        for cell in cells
    )
    difference_alpha = config.alpha * alpha_fraction / family_size
    equivalence_alpha = config.alpha * min(1, 2 * alpha_fraction)
    if test.difference:
        equivalence_alpha = config.alpha * alpha_fraction
        size = test.difference.estimate_trial_count(
            difference_alpha, equivalence_alpha, config.margin
        )
    else:
        size = statistics.estimate_sample_size(
            test.win_probability.value, difference_alpha, equivalence_alpha, config.margin
        )
    size = max(size, int(1.2 * min(map(len, cells))) + 1)
    unit = 10 ** max(0, len(str(size)) - 2)
    return size + -size % unit
