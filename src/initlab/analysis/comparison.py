"""A comparison table: arms that differ in one setting only, with their ranking and verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

from initlab.analysis import statistics
from initlab.analysis.arms import Arm
from initlab.analysis.paired import estimate_paired_difference
from initlab.analysis.pairs import Pair, Verdict, compare_pairs
from initlab.core.config import VerdictConfig
from initlab.core.metrics import Metric
from initlab.core.settings import USER_DEFINED, Settings, format_settings

MAX_ARMS_FOR_ALL_PAIRS = 100  # With more arms, only the pairs of the first-ranked arm are tested.


@dataclass(frozen=True)
class TableContext:
    """What all arms of a table have in common."""

    comparison_key: str
    dataset: str
    axes: dict[str, str]  # The names of the activation and the initialiser, unless compared.
    variant: Settings  # The other settings that differ between tables.
    aliases: dict[str, str] = field(default_factory=dict)  # The setting `names`.


class ComparisonTable:
    def __init__(self, context: TableContext, arms: list[Arm], config: VerdictConfig) -> None:
        self.context = context
        self.arms = arms
        self.config = config
        self.metric = arms[0].metric

        self.ranking = _rank_arms(arms)
        baseline_candidates = [arm for arm in arms if config.baseline in (arm.name, arm.family)]
        self.baseline = min(baseline_candidates, key=lambda arm: len(arm.name), default=None)

        family_size = len(arms) * (len(arms) - 1) // 2
        if self.baseline:
            arm_pairs = [(arm, self.baseline) for arm in arms if arm is not self.baseline]
            family_size = len(arm_pairs)
        elif len(arms) > MAX_ARMS_FOR_ALL_PAIRS:
            arm_pairs = [(self.ranking[0], arm) for arm in self.ranking[1:]]
        else:
            arm_pairs = list(combinations(arms, 2))
        self.pairs = compare_pairs(arm_pairs, family_size, config)

        ordered_pairs = [*self.pairs, *(pair.swap_arms() for pair in self.pairs)]
        self.pair_by_arms = {(pair.a, pair.b): pair for pair in ordered_pairs}
        self.beaten_arms = {pair.a for pair in ordered_pairs if pair.verdict == Verdict.WORSE}

    @property
    def title(self) -> str:
        return self.format_title()

    @cached_property
    def leader(self) -> Arm:
        """The first-ranked arm that no other arm beats."""
        return next((arm for arm in self.ranking if arm not in self.beaten_arms), self.ranking[0])

    @cached_property
    def letters(self) -> dict[Arm, str]:
        """The compact letter display. It is empty unless all pairs were tested."""
        arm_count = len(self.arms)
        if len(self.pair_by_arms) < arm_count * (arm_count - 1):
            return dict.fromkeys(self.arms, "")
        ranks = {arm: rank for rank, arm in enumerate(self.ranking)}
        different_ranks = [
            (ranks[pair.a], ranks[pair.b]) for pair in self.pairs if pair.is_different
        ]
        letters = statistics.assign_group_letters(arm_count, different_ranks)
        return dict(zip(self.ranking, letters, strict=True))

    @property
    def is_paired(self) -> bool:
        return all(arm.cell.is_paired for arm in self.arms)

    @property
    def has_learned(self) -> bool:
        return any(arm.has_learned and not arm.has_all_diverged for arm in self.arms)

    @property
    def open_pairs(self) -> list[Pair]:
        """The undecided pairs of the baseline, or of the leader with arms that are not beaten."""
        pairs = self.get_pairs(self.baseline or self.leader)
        undecided_pairs = [pair for pair in pairs if pair.verdict == Verdict.UNDECIDED]
        if self.baseline:
            return undecided_pairs
        return [pair for pair in undecided_pairs if pair.b not in self.beaten_arms]

    def get_pairs(self, arm: Arm) -> list[Pair]:
        """Return the tested pairs with `arm` as `a`, in the ranking order of `b`."""
        keys = [(arm, other_arm) for other_arm in self.ranking]
        return [self.pair_by_arms[key] for key in keys if key in self.pair_by_arms]

    def list_unbeaten_arms(self, arms: Sequence[Arm]) -> list[Arm]:
        """Return those of `arms` that no other of `arms` beats, best first."""
        unbeaten_arms = []
        for arm in self.ranking:
            winners = [pair.b for pair in self.get_pairs(arm) if pair.verdict == Verdict.WORSE]
            if arm in arms and not any(winner in arms for winner in winners):
                unbeaten_arms.append(arm)
        return unbeaten_arms

    def format_title(self, variant: Settings | None = None) -> str:
        """`variant` replaces the settings that distinguish this table from the others."""
        context = self.context
        variant = context.variant if variant is None else variant
        names = [context.dataset]
        model = self.arms[0].cell.settings.get("model")
        is_model_shown = "model" in context.variant or context.comparison_key == "model"
        if model not in (None, "paper", "standard") and not is_model_shown:
            names.append(model)
        names += [name for name in context.axes.values() if name != USER_DEFINED]
        settings = []
        for key in variant:
            alias = context.aliases.get(variant[key]) if isinstance(variant[key], str) else None
            settings.append(alias or format_settings(variant, [key]))
        parts = [*(context.aliases.get(name, name) for name in names), " ".join(settings)]
        return ", ".join(filter(None, parts)) or "all results"

    def replace_metric(self, metric: Metric) -> "ComparisonTable":
        arms = [replace(arm, metric=metric) for arm in self.arms]
        return ComparisonTable(self.context, arms, self.config)


def _rank_arms(arms: list[Arm]) -> list[Arm]:
    """Sort by the quantity that the tests estimate, best first."""
    if all(arm.cell.is_paired for arm in arms):
        # The arm with the most trials has a result for the trials of every other arm.
        reference_arm = max(arms, key=lambda arm: (len(arm.cell), -arm.diverged_count))
        advantages = [estimate_paired_difference(arm, reference_arm).value for arm in arms]
    else:
        advantages = statistics.sum_win_probabilities([arm.errors for arm in arms])
    advantage_by_arm = dict(zip(arms, advantages, strict=True))
    return sorted(arms, key=lambda arm: -round(advantage_by_arm[arm], 10))
