"""State in sentences how the winner and the optimal learning rate change along a sweep."""

from collections import defaultdict

from initlab.analysis.transfer import Transfer
from initlab.analysis.trends import Trend
from initlab.core.text import join_words
from initlab.report.answers import Answer

STABILITY_PHRASES = {
    True: "stays within a factor of 2",
    False: "moves by more than a factor of 2",
    None: "is not shown to stay within a factor of 2, or to move by more",
}


def build_transfer_answers(transfers: list[Transfer]) -> list[Answer]:
    sentences = defaultdict(list)
    for transfer in transfers:
        rates = [f"{x.estimate_lr(x.arm.alpha).value:.2g}" for x in transfer.optima.values()]
        values = ", ".join(
            f"{lr} at {size}" for lr, size in zip(rates, transfer.optima, strict=True)
        )
        sentence = f"With {transfer.label}, it {STABILITY_PHRASES[transfer.is_stable]} ({values})."
        if any(optimum.is_at_edge for optimum in transfer.optima.values()):
            sentence += " An optimum lies at the edge of the learning rates that were tried."
        sentences[transfer.title, transfer.key].append(sentence)
    return [
        Answer(title, f"The optimal learning rate as {key} grows:", " ".join(texts))
        for (title, key), texts in sentences.items()
    ]


def describe_winner_change(trend: Trend) -> str:
    winners_by_value = trend.list_unbeaten_labels()
    if len(winners_by_value) < 2:
        return "Fewer than two values have several initialisers, so no winner can be followed."

    winner_lists = [winners for winners in winners_by_value.values() if winners]
    candidates = winner_lists[0] if winner_lists else []
    constant_winners = [c for c in candidates if all(c in winners for winners in winner_lists)]
    if not winner_lists:
        headline = "Every network diverged."
    elif not constant_winners:
        headline = "The winner changes."
    elif all(len(winners) == 1 for winners in winner_lists):
        headline = f"The winner does not change: it is {constant_winners[0]}."
    else:
        labels = join_words(constant_winners, "or")
        headline = f"No change of winner is shown: nothing beats {labels} at any value."
    details = [
        f"{value}: {join_words(winners or ['all diverged'], 'or')}"
        for value, winners in winners_by_value.items()
    ]
    return f"{headline} Unbeaten at {'; '.join(details)}."
