"""State the verdicts of a comparison table in sentences."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from initlab.analysis import paper
from initlab.analysis.arms import Arm
from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.convergence import is_still_improving
from initlab.analysis.pairs import Pair, Verdict
from initlab.core.metrics import ACCURACY, DEFAULT_METRIC, STEPS_TO_THRESHOLD, TEST_LOSS
from initlab.core.tasks import CLASSIFICATION, REGRESSION
from initlab.core.text import format_truncated_list, join_words
from initlab.report.answer_table import build_answer_table, shows_rmse
from initlab.report.conditions import describe_conditions
from initlab.report.formatting import TextTable, format_percentage, format_probability
from initlab.report.snippet import format_snippet

MAX_LISTED_ARMS = 8
LONGER_TRAINING_FACTOR = 4
MAX_DIAGNOSES = 2
BASELINE_PHRASES = {
    Verdict.BETTER: "Better than",
    Verdict.WORSE: "Worse than",
    Verdict.EQUIVALENT: "Equivalent to",
    Verdict.UNDECIDED: "Undecided against",
}


@dataclass(frozen=True)
class Answer:
    title: str
    headline: str
    details: str
    conditions: str = ""
    table: TextTable | None = None
    code: str = ""  # Applies the recommended initialiser.
    tuning_command: str = ""  # Repeats the comparison with tuned learning rates.
    longer_setting: str = ""  # Trains longer. It is empty if the loss had stopped falling.


@dataclass(frozen=True)
class Conclusion:
    headline: str
    sentences: list[str]
    recommended_arm: Arm | None = None


def build_answer(table: ComparisonTable) -> Answer:
    conclusion = _draw_conclusion(table)
    sentences = list(conclusion.sentences)
    diverged_counts = [
        f"{arm.label} {arm.diverged_count} of {len(arm.cell)}"
        for arm in table.ranking
        if arm.diverged_count
    ]
    if diverged_counts and not all(arm.has_all_diverged for arm in table.arms):
        counts = format_truncated_list(diverged_counts, MAX_LISTED_ARMS)
        sentences.append(f"{table.metric.failure_label.capitalize()}: {counts}.")
    code = ""
    if conclusion.recommended_arm and table.context.comparison_key == "init":
        code = format_snippet(conclusion.recommended_arm.cell)
    needs_tuning = _describe_fixed_rates(table) and len(table.arms) > 1
    return Answer(
        table.title,
        conclusion.headline,
        " ".join(sentences),
        describe_conditions(table),
        build_answer_table(table),
        code,
        _format_tuning_command(table) if needs_tuning else "",
        _format_longer_setting(table.leader),
    )


def _draw_conclusion(table: ComparisonTable) -> Conclusion:
    leader = table.leader
    has_no_score = all(arm.has_all_diverged for arm in table.arms)
    if has_no_score and table.metric.name == STEPS_TO_THRESHOLD.name:
        return Conclusion("No network reached the threshold.", ["Raise loss_threshold."])
    if has_no_score:
        advice = "Nothing can be ranked. Lower the learning rate or the gain."
        return Conclusion("Every network diverged.", [advice, *_list_diagnoses(table)])
    if not table.has_learned:
        return Conclusion(
            "Nothing learned.", [*_describe_baseline(leader), *_list_diagnoses(table)]
        )
    if len(table.arms) == 1:
        return Conclusion(f"Only {leader.label} was run, so there is nothing to compare.", [])
    if table.baseline:
        return _conclude_against_baseline(table, table.baseline)
    return _conclude_from_leader(table)


def _conclude_from_leader(table: ComparisonTable) -> Conclusion:
    leader, open_pairs = table.leader, table.open_pairs
    pairs = table.get_pairs(leader)
    won_pairs = [pair for pair in pairs if pair.verdict == Verdict.BETTER]
    equivalent_pairs = [pair for pair in pairs if pair.verdict == Verdict.EQUIVALENT]
    if not won_pairs and not equivalent_pairs and _has_too_few_networks(table):
        sizes = " against ".join(str(len(arm.cell)) for arm in table.ranking[:2])
        sentence = f"With {sizes}, no difference can be shown, however large it is."
        return Conclusion(
            "Too few networks to tell.", [sentence, *_describe_open_pairs(open_pairs)]
        )

    has_winner = not open_pairs and leader.has_learned
    sentences = []
    if open_pairs:
        sentences.append(f"{leader.label} leads, but is tied with {_list_opponents(open_pairs)}.")
    if equivalent_pairs:
        margin = f", within {table.config.margin:.0%}" if table.is_paired else ""
        opponents = _list_opponents(equivalent_pairs)
        sentences.append(f"{leader.label} is equivalent to {opponents}{margin}.")
    if won_pairs:
        sentences += _describe_difference(won_pairs[0], table, bool(sentences) or has_winner)
        if len(won_pairs) > 1:
            is_rest = len(won_pairs) == len(pairs)
            others = "the others" if is_rest else _list_opponents(won_pairs[1:])
            sentences.append(f"It also beats {others}.")
    sentences += _describe_other_metric(table)
    sentences += _describe_open_pairs(open_pairs)
    if not has_winner:
        return Conclusion("No clear winner.", sentences, leader if leader.has_learned else None)

    labels = [leader.label]
    labels += [pair.b.label for pair in equivalent_pairs if pair.b not in table.beaten_arms]
    subject = f"{join_words(labels)} {'is' if len(labels) == 1 else 'are'}"
    if fixed_rates := _describe_fixed_rates(table):
        return Conclusion(f"{subject} best{fixed_rates}.", sentences, leader)
    if leader.cell.training is None:
        return Conclusion(f"{subject} best in these results.", sentences, leader)
    return Conclusion(f"Use {join_words(labels, 'or')}.", sentences, leader)


def _conclude_against_baseline(table: ComparisonTable, baseline: Arm) -> Conclusion:
    pairs = [pair.swap_arms() for pair in table.get_pairs(baseline)]
    sentences = []
    for verdict, phrase in BASELINE_PHRASES.items():
        if labels := [pair.a.label for pair in pairs if pair.verdict == verdict]:
            sentences.append(f"{phrase} {baseline.label}: {join_words(labels)}.")
    sentences += _describe_difference(pairs[0], table, is_subject_known=False)
    sentences += _describe_other_metric(table)
    sentences += _describe_open_pairs(table.open_pairs)

    scope = _describe_fixed_rates(table)
    winners = [pair.a for pair in pairs if pair.verdict == Verdict.BETTER]
    if not winners:
        return Conclusion(f"Nothing is shown to beat {baseline.label}{scope}.", sentences)
    verb = "beats" if len(winners) == 1 else "beat"
    headline = f"{join_words(arm.label for arm in winners)} {verb} {baseline.label}{scope}."
    return Conclusion(headline, sentences, winners[0])


def _describe_baseline(leader: Arm) -> list[str]:
    assert leader.cell.baseline
    task = CLASSIFICATION if ACCURACY.name in leader.cell.baseline.scores else REGRESSION
    return [f"Nothing clearly beats predicting {task.baseline_description}."]


def _format_longer_setting(leader: Arm) -> str:
    training = leader.cell.training
    if not training or not leader.has_learned or not is_still_improving(leader.cell):
        return ""
    if epoch_count := leader.cell.settings.get("trainer.max_epochs"):
        return f"trainer.max_epochs={LONGER_TRAINING_FACTOR * epoch_count}"
    step_count = (training.validation_curve or training.train_curve).steps[-1]
    return f"trainer.max_steps={LONGER_TRAINING_FACTOR * step_count}"


def _list_diagnoses(table: ComparisonTable) -> list[str]:
    labels_by_diagnosis = defaultdict(list)
    for arm in table.ranking:
        if arm.cell.training and arm.cell.training.diagnosis:
            labels_by_diagnosis[arm.cell.training.diagnosis].append(arm.label)
    return [
        f"Diagnosis for {format_truncated_list(labels, MAX_LISTED_ARMS)}: {diagnosis}"
        for diagnosis, labels in list(labels_by_diagnosis.items())[:MAX_DIAGNOSES]
    ]


def _describe_fixed_rates(table: ComparisonTable) -> str:
    """Return a phrase that limits the verdict to fixed learning rates, or "" if it needs none."""
    cell = table.arms[0].cell
    is_known = cell.training or paper.get_published_median(cell) or "optimizer.lr" in cell.settings
    learning_rates = {arm.cell.settings.get("optimizer.lr") for arm in table.arms}
    if cell.is_tuned and not table.is_paired:  # Format 2 shared one search among all networks.
        return " at these learning rates"
    if not is_known or learning_rates == {"auto"} or table.context.comparison_key == "optimizer.lr":
        return ""
    return " at this learning rate" if len(learning_rates) == 1 else " at these learning rates"


def _format_tuning_command(table: ComparisonTable) -> str:
    """Return the commands that trained the arms, with `optimizer.lr=auto`."""
    summaries = [arm.cell.training for arm in table.arms if arm.cell.training]
    if not summaries:
        return ""
    commands = [summary.commands[-1] for summary in summaries if summary.commands]
    if not commands or any(command.startswith("initlab.") for command in commands):
        return 'settings={"optimizer.lr": "auto"}'
    commands = [re.sub(r" '?\+*optimizer\.lr=\S*", "", command) for command in commands]
    return "\n".join(f"{command} optimizer.lr=auto" for command in dict.fromkeys(commands))


def _has_too_few_networks(table: ComparisonTable) -> bool:
    """Return whether even the smallest possible p-value would not be significant."""
    size = max(min(len(pair.a.cell), len(pair.b.cell)) for pair in table.pairs)
    if table.is_paired:
        return size < 2
    return bool(2.0 ** (1 - size) * len(table.pairs) >= table.config.alpha)


def _list_opponents(pairs: list[Pair], conjunction: str = "and") -> str:
    labels = [pair.b.label for pair in pairs]
    if len(labels) > MAX_LISTED_ARMS:
        return format_truncated_list(labels, MAX_LISTED_ARMS)
    return join_words(labels, conjunction)


def _describe_difference(pair: Pair, table: ComparisonTable, is_subject_known: bool) -> list[str]:
    metric, level = pair.a.metric, f"{100 * (1 - pair.a.alpha):g}% CI"
    if not pair.improvement:
        probability, *bounds = map(format_probability, pair.win_probability)
        subject = "It" if is_subject_known else pair.a.label
        return [
            f"{subject} beats {pair.b.label} in {probability} of pairs of networks "
            f"({level}: {' to '.join(bounds)})."
        ]
    if pair.b.has_all_diverged:
        return [f"{'It' if is_subject_known else pair.a.label} beats {pair.b.label}."]
    quantity = "squared error" if shows_rmse(table) else metric.label
    if metric.is_fraction or metric.name == STEPS_TO_THRESHOLD.name:
        quantity = "error rate" if metric.is_fraction else "step count"
    is_higher = metric.greater_is_better and not metric.is_fraction
    value, low, high = pair.improvement
    if value < 0:
        is_higher, value, low, high = not is_higher, -value, -high, -low
    subject = f"Its {quantity}" if is_subject_known else f"The {quantity} of {pair.a.label}"
    return [
        f"{subject} is {format_percentage(value)} {'higher' if is_higher else 'lower'} than that "
        f"of {pair.b.label} ({level}: {format_percentage(low)} to {format_percentage(high)})."
    ]


def _describe_other_metric(table: ComparisonTable) -> list[str]:
    """Return a sentence if accuracy and the error have different leaders."""
    metric = ACCURACY
    if table.metric.name == ACCURACY.name:
        metric = TEST_LOSS if table.is_paired else DEFAULT_METRIC
    if any(math.isnan(arm.cell.compute_median(metric.name)) for arm in table.arms):
        return []
    other_table = table.replace_metric(metric)
    other_leader, leader = other_table.leader, other_table.arms[table.arms.index(table.leader)]
    if np.median(other_leader.errors) >= np.median(leader.errors):
        return []
    pair = other_table.pair_by_arms.get((other_leader, leader))
    negation = "" if pair and pair.verdict == Verdict.BETTER else "not "
    medians = [arm.cell.compute_median(metric.name) for arm in (other_leader, leader)]
    scores = " against ".join(map(metric.format_score, medians))
    return [
        f"By {metric.label}, {other_leader.label} leads ({scores}), and is "
        f"{negation}shown to be better."
    ]


def _describe_open_pairs(pairs: list[Pair]) -> list[str]:
    sentences = []
    if inconsistent_pairs := [pair for pair in pairs if pair.p_verdict < pair.a.alpha]:
        sentences.append(
            f"Against {_list_opponents(inconsistent_pairs)}, one is better in most trials, "
            "but worse on average because of a few very poor or diverged runs."
        )
    elif sizes := [pair.networks_needed for pair in pairs if pair.networks_needed]:
        unit = "trials" if pairs[0].difference else "networks each"
        sentences.append(f"About {max(sizes):,} {unit} would decide it.")
    return sentences
