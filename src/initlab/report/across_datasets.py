"""The verdict across datasets, as sentences and as CSV rows."""

from initlab.analysis.across_datasets import DatasetRanking
from initlab.analysis.pairs import Verdict
from initlab.core.text import format_truncated_list
from initlab.report.answers import MAX_LISTED_ARMS, Answer
from initlab.report.csv_files import CsvTable


def build_ranking_answer(ranking: DatasetRanking) -> Answer:
    leader, *_ = labels = ranking.labels
    leader_pairs = [pair for pair in ranking.pairs if pair.a == 0]
    worse_labels = [labels[pair.b] for pair in leader_pairs if pair.verdict == Verdict.BETTER]
    undecided_labels = [labels[pair.b] for pair in leader_pairs if pair.verdict != Verdict.BETTER]
    ranks = [f"{label} {rank:.2f}" for label, rank in zip(labels, ranking.mean_ranks, strict=True)]
    sentences = [f"Mean ranks: {format_truncated_list(ranks, MAX_LISTED_ARMS)}."]
    if worse_labels:
        max_p = max(pair.p_holm for pair in leader_pairs if pair.verdict == Verdict.BETTER)
        opponents = format_truncated_list(worse_labels, MAX_LISTED_ARMS)
        sentences.append(f"{leader} beats {opponents} (adjusted p up to {max_p:.2g}).")
    if undecided_labels:
        opponents = format_truncated_list(undecided_labels, MAX_LISTED_ARMS)
        sentences.append(f"{leader} is not shown to beat {opponents}.")
    if 2.0 ** (1 - len(ranking.tables)) * len(ranking.pairs) >= ranking.tables[0].config.alpha:
        sentences.append("There are too few datasets to show any difference across them.")

    metric = ranking.tables[0].metric
    tests = "Wilcoxon's signed-rank test with Holm's correction"
    if ranking.friedman_p is not None:
        tests = f"Friedman's test (p = {ranking.friedman_p:.2g}), then {tests}"
    conditions = (
        f"by {tests}, on the median {metric.label} for each dataset; "
        f"{'higher' if metric.greater_is_better else 'lower'} is better."
    )
    headline = (
        f"No clear winner; {leader} leads."
        if undecided_labels
        else f"{leader} is best in these results."
    )
    return Answer(ranking.title, headline, " ".join(sentences), conditions)


def build_rankings_table(rankings: list[DatasetRanking]) -> CsvTable:
    header = [
        "table",
        "a",
        "b",
        "mean_rank_a",
        "mean_rank_b",
        "p_friedman",
        "p",
        "p_holm",
        "verdict",
    ]
    rows = []
    for ranking in rankings:
        for pair in ranking.pairs:
            labels = [ranking.labels[pair.a], ranking.labels[pair.b]]
            mean_ranks = [ranking.mean_ranks[pair.a], ranking.mean_ranks[pair.b]]
            p_values = [ranking.friedman_p, pair.p, pair.p_holm]
            rows.append([ranking.title, *labels, *mean_ranks, *p_values, pair.verdict.value])
    return CsvTable(header, rows)
