"""One verdict across datasets, from each arm's median score on each dataset.

The method is Friedman's test (Demšar, 2006), followed by Wilcoxon's signed-rank test for each pair
with Holm's correction (Benavoli, Corani and Mangili, 2016).
"""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from itertools import combinations

import numpy as np
from scipy import stats

from initlab.analysis import statistics
from initlab.analysis.comparison import MAX_ARMS_FOR_ALL_PAIRS, ComparisonTable
from initlab.analysis.pairs import Verdict
from initlab.core.settings import USER_DEFINED, compute_digest, format_settings


@dataclass(frozen=True)
class RankedPair:
    """`a` and `b` are indices of arms, and `a` has the better mean rank."""

    a: int
    b: int
    p: float
    p_holm: float
    verdict: Verdict


@dataclass(frozen=True)
class DatasetRanking:
    title: str
    tables: list[ComparisonTable]  # One for each dataset.
    labels: list[str]  # Of the arms that every table has, by mean rank.
    mean_ranks: list[float]
    friedman_p: float | None  # None for two arms.
    pairs: list[RankedPair]

    @property
    def letters(self) -> list[str]:
        if len(self.labels) > MAX_ARMS_FOR_ALL_PAIRS:
            return [""] * len(self.labels)
        different_pairs = [(p.a, p.b) for p in self.pairs if p.verdict != Verdict.UNDECIDED]
        return statistics.assign_group_letters(len(self.labels), different_pairs)


def rank_across_datasets(tables: list[ComparisonTable]) -> list[DatasetRanking]:
    """Return a ranking for each group of tables that differ only in their dataset."""
    groups = defaultdict(list)
    for table in tables:
        groups[compute_digest(asdict(replace(table.context, dataset="")))].append(table)
    rankings = []
    for group in groups.values():
        errors_by_label = [{a.label: np.median(a.errors) for a in table.arms} for table in group]
        labels = [x for x in errors_by_label[0] if all(x in errors for errors in errors_by_label)]
        if len(group) > 1 and len(labels) > 1:
            errors = np.array([[errors[label] for label in labels] for errors in errors_by_label])
            errors = errors.clip(max=statistics.FINITE_INFINITY)  # Two diverged arms tie.
            rankings.append(_rank_arms(group, labels, errors))
    return rankings


def _rank_arms(
    tables: list[ComparisonTable], labels: list[str], errors: np.ndarray
) -> DatasetRanking:
    """`errors` is [datasets, arms], and lower is better."""
    mean_ranks = stats.rankdata(errors, axis=1).mean(0)
    order = mean_ranks.argsort(kind="stable")
    errors, arm_count, alpha = errors[:, order], len(labels), tables[0].config.alpha
    friedman_p = None
    if arm_count > 2:
        has_differences = np.ptp(errors, axis=1).any()
        friedman_p = float(stats.friedmanchisquare(*errors.T).pvalue) if has_differences else 1.0

    index_pairs = [(0, index) for index in range(1, arm_count)]
    if arm_count <= MAX_ARMS_FOR_ALL_PAIRS:
        index_pairs = list(combinations(range(arm_count), 2))
    differences = [errors[:, b] - errors[:, a] for a, b in index_pairs]
    p_values = [float(stats.wilcoxon(d).pvalue) if d.any() else 1.0 for d in differences]
    holm_p_values = statistics.apply_holm_correction(p_values, arm_count * (arm_count - 1) // 2)
    pairs = []
    for (a, b), d, p, p_holm in zip(index_pairs, differences, p_values, holm_p_values, strict=True):
        verdict = Verdict.UNDECIDED
        if max(p_holm, friedman_p or 0) < alpha:
            signed_ranks = np.sign(d[d != 0]) * stats.rankdata(np.abs(d[d != 0]))
            verdict = Verdict.BETTER if signed_ranks.sum() > 0 else Verdict.WORSE
        pairs.append(RankedPair(a, b, p, float(p_holm), verdict))

    context = tables[0].context
    parts = [f"across {len(tables):,} datasets"]
    parts += [name for name in context.axes.values() if name != USER_DEFINED]
    title = ", ".join(filter(None, [*parts, format_settings(context.variant, context.variant)]))
    labels = [labels[index] for index in order]
    return DatasetRanking(title, tables, labels, mean_ranks[order].tolist(), friedman_p, pairs)
