"""The report's tables, as plain text that each template escapes."""

import math

import numpy as np

from initlab.analysis import paper
from initlab.analysis.arms import Arm
from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.pairs import Verdict
from initlab.analysis.statistics import Estimate
from initlab.core.metrics import Metric
from initlab.core.settings import format_compact_value, format_value, get_all_keys
from initlab.report.answer_table import format_accuracy
from initlab.report.formatting import TextTable, format_percentage, format_probability
from initlab.storage.cell_results import CellResults

MAX_RESULT_COLUMNS = 6  # Further columns continue in another table.


def is_paper_table(table: ComparisonTable) -> bool:
    """Return whether `table` follows the paper's protocol or holds its published results."""
    cells = [arm.cell for arm in table.arms]
    return all(paper.follows_protocol(cell) or paper.get_published_median(cell) for cell in cells)


def build_results_tables(tables: list[ComparisonTable]) -> list[TextTable]:
    """Return tables with a row for each arm and a column for each comparison, for a paper."""
    labels = list(dict.fromkeys(arm.label for table in tables for arm in table.arms))
    title = _format_results_caption(tables)
    text_tables = []
    for start in range(0, len(tables), MAX_RESULT_COLUMNS):
        text_table = TextTable(title, [""], [[label] for label in labels])
        for column_index, table in enumerate(tables[start : start + MAX_RESULT_COLUMNS], 1):
            text_table.header.append(table.title)
            arms_by_label = {arm.label: arm for arm in table.arms}
            best_arms = _find_best_means(table)
            for row_index, label in enumerate(labels):
                arm = arms_by_label.get(label)
                text = _format_result(table, arm, best_arms) if arm else "-"
                text_table.rows[row_index].append(text)
                if arm in best_arms:
                    text_table.bold_cells.add((row_index, column_index))
        text_tables.append(text_table)

    complete_tables = [table for table in tables if len(table.arms) == len(labels)]
    rankings = [[arm.label for arm in sorted(t.arms, key=_get_mean_error)] for t in complete_tables]
    if len(rankings) > 1:
        text_tables[-1].header.append("mean rank")
        for row, label in zip(text_tables[-1].rows, labels, strict=True):
            row.append(f"{np.mean([ranking.index(label) + 1 for ranking in rankings]):.1f}")
    return text_tables


def build_p_value_tables(tables: list[ComparisonTable], alpha: float) -> list[TextTable]:
    """Return matrices like the paper's Tables 1 to 6, for unpaired tables with all pairs tested."""
    complete_tables = [t for t in tables if t.pairs and t.letters[t.arms[0]] and not t.is_paired]
    text_tables = []
    for table_number, table in enumerate(complete_tables, 1):
        number_format = ".3f" if is_paper_table(table) else ".2g"
        title = f"Table {table_number}. {table.title}: Mann-Whitney p"
        text_table = TextTable(title, ["", *(arm.label for arm in table.arms)])
        for row_index, a in enumerate(table.arms):
            row = [a.label]
            for column_index, b in enumerate(table.arms, 1):
                pair = table.pair_by_arms.get((a, b))
                row.append(f"{pair.p:{number_format}}" if pair else "-")
                if pair and pair.p < alpha:
                    text_table.bold_cells.add((row_index, column_index))
            text_table.rows.append(row)
        text_tables.append(text_table)
    return text_tables


def build_ranking_table(table: ComparisonTable) -> TextTable:
    arms, metric = table.ranking, table.metric
    columns = {
        "": [arm.label for arm in arms],
        "group": [table.letters[arm] for arm in arms],
        "networks": [f"{len(arm.cell):,}" for arm in arms],
        f"median {metric.label}": [_format_estimate(metric, arm.median) for arm in arms],
        "interquartile mean": [_format_estimate(metric, arm.iqm) for arm in arms],
        "accuracy": [format_accuracy(arm) for arm in arms],
        "learning rate": [format_value(arm.cell.get_tuned_value("lr") or "") for arm in arms],
        "gain": [format_value(arm.cell.get_tuned_value("gain") or "") for arm in arms],
        "diverged": [str(arm.diverged_count) for arm in arms],
    }
    columns = {name: texts for name, texts in columns.items() if any(texts)}
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return TextTable(f"{table.title}: ranking", list(columns), rows)


def build_verdicts_table(table: ComparisonTable) -> TextTable:
    header = [
        "A",
        "B",
        "p",
        "Holm p",
        "adjusted p",
        "chance that A beats B",
        "A is",
        "networks needed",
    ]
    if table.is_paired:
        header = ["A", "B", "adjusted p", "improvement of A over B", "A is", "trials needed"]
    text_table = TextTable(f"{table.title}: verdicts", header)
    for row_index, pair in enumerate(table.pairs):
        p_values = [pair.p, pair.p_holm, pair.p_verdict]
        effect, low, high = map(format_probability, pair.win_probability)
        if table.is_paired and pair.improvement:
            p_values = [pair.p_verdict]
            effect, low, high = map(format_percentage, pair.improvement)
        row = [pair.a.label, pair.b.label, *(f"{p_value:.2g}" for p_value in p_values)]
        row += [f"{effect} ({low} to {high})", pair.verdict.value]
        row.append(f"about {pair.networks_needed:,}" if pair.networks_needed else "-")
        text_table.rows.append(row)
        if pair.is_different:
            text_table.bold_cells.add((row_index, header.index("A is")))
    return text_table


def build_claims_table(tables: list[ComparisonTable], ignore_protocol: bool) -> TextTable:
    header = ["claim", "where", "status", "verdicts, with the chance of winning or the improvement"]
    text_table = TextTable("The paper's claims", header)
    for claim in paper.CLAIMS:
        for table in tables:
            if status_and_evidence := _evaluate_claim(claim, table, ignore_protocol):
                text_table.rows.append([claim.text, table.title, *status_and_evidence])
    return text_table


def build_medians_table(tables: list[ComparisonTable]) -> TextTable:
    title = f"Median {paper.METRIC.label}, here and as published"
    text_table = TextTable(title, ["where", "", "here", "published"])
    for table in tables:
        for arm in table.arms:
            published_median = paper.get_published_median(arm.cell)
            if published_median and table.metric.name == paper.METRIC.name:
                median = _format_estimate(table.metric, arm.median)
                text_table.rows.append([table.title, arm.label, median, f"{published_median:.4f}"])
    return text_table


def build_settings_table(cells: list[CellResults]) -> TextTable:
    all_settings = [cell.settings for cell in cells]
    rows = []
    for key in sorted(get_all_keys(all_settings)):
        if key == "init.gain" or not key.startswith("init"):
            values = [format_compact_value(s[key]) for s in all_settings if key in s]
            rows.append([key, "; ".join(dict.fromkeys(values))])
    for settings in all_settings:
        keys = [key for key in settings if key.startswith("init.") and key != "init.gain"]
        row = [f"init={settings['init']}", ", ".join(format_value(settings[key]) for key in keys)]
        if row not in rows:
            rows.append(row)
    return TextTable("Settings", ["setting", "values"], rows)


def _evaluate_claim(
    claim: paper.Claim, table: ComparisonTable, ignore_protocol: bool
) -> tuple[str, str] | None:
    """Return the claim's status and its evidence, or None if `table` does not test the claim."""
    arms = {}
    for arm in table.arms:
        if ignore_protocol or paper.get_published_median(arm.cell):
            arms[arm.name.removesuffix(" (gain=auto)")] = arm
    has_arms = {claim.subject, *claim.opponents} <= arms.keys()
    if table.baseline or table.context.axes.get("activation") != claim.activation or not has_arms:
        return None

    pairs = [table.pair_by_arms[arms[claim.subject], arms[name]] for name in claim.opponents]
    # With many networks a negligible difference is significant. That does not refute "alike".
    is_negligible = claim.verdict == Verdict.EQUIVALENT and all(p.is_within_margin for p in pairs)
    verdicts = {Verdict.EQUIVALENT} if is_negligible else {pair.verdict for pair in pairs}
    if verdicts - {claim.verdict, Verdict.UNDECIDED}:
        status = "overturned"
    else:
        status = "undecided" if Verdict.UNDECIDED in verdicts else "held"
    results = []
    for pair in pairs:
        effect = format_probability(pair.win_probability.value)
        if pair.improvement:
            effect = format_percentage(pair.improvement.value)
        results.append(f"{pair.b.label}: {pair.verdict} ({effect})")
    evidence = f"{arms[claim.subject].label} against {'; '.join(results)}"
    return status, evidence + (", within the margin" if is_negligible else "")


def _format_results_caption(tables: list[ComparisonTable]) -> str:
    metric, arms = tables[0].metric, [arm for table in tables for arm in table.arms]
    unit = "trials" if all(table.is_paired for table in tables) else "networks"
    definition = f" ({metric.definition})" if metric.definition else ""
    caption = (
        f"Mean ± standard deviation of the {metric.label}{definition}, with the number of {unit} "
        f"in brackets; {'higher' if metric.greater_is_better else 'lower'} is better. Bold marks "
        "the best mean of a column, and † an entry that is not significantly worse than that one "
        f"(adjusted p ≥ {tables[0].config.alpha:g})."
    )
    if any(arm.diverged_count for arm in arms):
        caption += (
            f' "18 of 20" means that two {unit} have no finite score; such an entry is never bold.'
        )
    return caption


def _get_mean_error(arm: Arm) -> float:
    """Infinite if a network has diverged."""
    return float(arm.errors.mean())


def _find_best_means(table: ComparisonTable) -> list[Arm]:
    """Return the arms with the best mean as it is displayed, best first."""
    arms = sorted((arm for arm in table.arms if not arm.diverged_count), key=_get_mean_error)
    texts = [table.metric.format_score(arm.sign * _get_mean_error(arm)) for arm in arms]
    return [arm for arm, text in zip(arms, texts, strict=True) if text == texts[0]]


def _format_result(table: ComparisonTable, arm: Arm, best_arms: list[Arm]) -> str:
    scores = arm.sign * arm.errors[np.isfinite(arm.errors)]
    count = f"{len(scores):,} of {len(arm.cell):,}" if arm.diverged_count else f"{len(scores):,}"
    text = table.metric.format_score(scores.mean() if len(scores) else math.inf)
    if len(scores) > 1:
        std = scores.std(ddof=1)
        decimal_count = len(text.partition(".")[2])
        if text.endswith("%"):
            text += f" ± {std:.2%}"
        else:
            text += f" ± {std:.2g}" if "e" in text else f" ± {std:.{decimal_count}f}"
    pair = table.pair_by_arms.get((best_arms[0], arm)) if best_arms else None
    is_tied = pair and arm not in best_arms and pair.verdict != Verdict.BETTER
    return f"{text} ({count}){' †' if is_tied else ''}"


def _format_estimate(metric: Metric, estimate: Estimate) -> str:
    value, low, high = map(metric.format_score, estimate)
    has_interval = math.isfinite(estimate.value) and not math.isnan(estimate.low)
    return f"{value} ({low} to {high})" if has_interval else value
