import numpy as np
import pytest
from support import (
    make_results,
    make_tables,
)

from initlab.analysis.grid_points import list_grid_points
from initlab.analysis.trends import find_trends
from initlab.report import answers
from initlab.report.sweep_answers import describe_winner_change
from initlab.report.tables import build_claims_table

SCORES = np.linspace(0.1, 0.2, 20)


def make_table(*overrides, **arms):
    return make_tables([make_results(*arm) for arm in arms.items()], *overrides)[0]


def format_answer(*overrides, **arms):
    answer = answers.build_answer(make_table(*overrides, **arms))
    return f"{answer.headline} {answer.details}"


def test_verdicts_and_letters():
    result = make_table(he=SCORES + 1, nox=SCORES, xavier=SCORES + 0.001)
    assert [pair.verdict for pair in result.pairs] == ["worse", "worse", "undecided"]
    assert {arm.name: result.letters[arm] for arm in result.ranking} == {
        "nox": "a",
        "xavier": "a",
        "he": "b",
    }
    assert result.pairs[2].networks_needed > 20 and result.pairs[0].win_probability.value == 0


def test_equivalence_depends_on_sample_size_margin_and_alpha():
    many = np.linspace(0, 1, 200)
    assert make_table(he=many, nox=many).pairs[0].verdict == "equivalent"
    assert make_table("margin=0.02", he=many, nox=many).pairs[0].verdict == "undecided"
    assert make_table(he=SCORES, nox=SCORES).pairs[0].verdict == "undecided"
    assert make_table("alpha=0.2", he=[1, 2, 3, 4], nox=[5, 6, 7, 8]).pairs[0].verdict == "better"


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ({"he": SCORES, "nox": SCORES[:7] + 1}, "he is best in these results."),
        ({"he": [1, 2, 3], "nox": [4, 5, 6]}, "With 3 against 3, no difference can be shown"),
        ({"he": [1, 2, 3, 4], "nox": [5, 6, 7, 8]}, "Too few networks"),
        ({"he": range(6), "nox": range(6, 12)}, "It beats nox in 100% of pairs"),
        ({"he": [1], "nox": [2]}, "Too few networks"),
        ({"he": SCORES}, "Only he was run"),
        ({"he": [0.9] * 20, "nox": [0.9] * 20}, "No clear winner"),
        ({"he": [np.nan] * 20, "nox": SCORES}, "nox is best"),
        ({"he": [np.nan] * 20, "nox": SCORES}, "Diverged: he 20 of 20"),
        ({"he": [np.inf] * 200, "nox": [np.inf] * 200}, "Every network diverged"),
    ],
)
def test_answer_text_for_edge_cases(arms, message):
    assert message in format_answer(**arms)


def test_fully_diverged_cells_are_not_equivalent():
    assert make_table(he=[np.inf] * 200, nox=[np.inf] * 200).pairs[0].verdict == "undecided"


def test_settings_split_tables_and_gains_are_arms():
    cells = [
        make_results(
            init,
            SCORES + ((init == "he") == (lr == 0.5)),
            settings={"optimizer.lr": lr, "init.gain": gain},
        )
        for lr in (0.5, 0.045)
        for init in ("he", "nox")
        for gain in (1.0, 2.0)
    ]
    tables = make_tables(cells)
    assert [t.title for t in tables] == [f"mnist, relu, optimizer.lr={lr}" for lr in (0.045, 0.5)]
    assert [arm.name for arm in tables[0].arms] == ["he", "he (gain=2)", "nox", "nox (gain=2)"]
    trends = find_trends(list_grid_points(tables))
    assert describe_winner_change(*trends["optimizer.lr"]).startswith("The winner changes")
    assert describe_winner_change(trends["init.gain"][0]).startswith(
        "The winner does not change: it is he"
    )


def test_trend_with_single_arm_has_no_winner():
    cells = [
        make_results("he", SCORES),
        make_results("nox", SCORES + 1),
        make_results("nox", SCORES + 2, settings={"init.gain": 2}),
    ]
    (trend,) = find_trends(list_grid_points(make_tables(cells)))["init.gain"]
    assert "no winner can be followed" in describe_winner_change(trend)


def test_activations_can_be_compared():
    cells = [
        make_results(i, SCORES + (a == "relu"), a) for i in ("he", "nox") for a in ("relu", "tanh")
    ]
    tables = make_tables(cells, "compare=activation")
    assert [(t.context.axes["init"], t.ranking[0].name) for t in tables] == [
        ("he", "tanh"),
        ("nox", "tanh"),
    ]


@pytest.mark.parametrize(
    ("n", "shift", "status"),
    [(200, 0, "held"), (3000, 0.03, "held"), (20, 0, "undecided"), (20, 1, "overturned")],
)
def test_claim_status_follows_from_scores(n, shift, status):
    tables = [make_table(he=np.linspace(0, 1, n), nox=np.linspace(0, 1, n) + shift)]
    assert [row[2] for row in build_claims_table(tables, ignore_protocol=True).rows] == [status]
    assert build_claims_table(tables, ignore_protocol=False).rows == []


def test_baseline_reduces_holm_family_size():
    arms = {"he": SCORES + 0.5, "nox": SCORES, "xavier": SCORES + 1, "lecun": SCORES + 0.501}
    baseline_table = make_table("baseline=he", **arms)
    assert [(p.a.name, p.b.name, p.verdict) for p in baseline_table.pairs] == [
        ("nox", "he", "better"),
        ("xavier", "he", "worse"),
        ("lecun", "he", "undecided"),
    ]
    assert baseline_table.pairs[0].p_holm == pytest.approx(make_table(**arms).pairs[0].p_holm / 2)
    assert "nox beats he." in format_answer("baseline=he", **arms)


def test_many_arms_test_only_leader_pairs():
    many = make_table(**{f"arm{i}": SCORES + (i != 77) for i in range(150)})
    assert many.leader.name == "arm77" and len(many.pairs) == 149
    assert many.pairs[0].p_holm == pytest.approx(many.pairs[0].p * 150 * 149 / 2)


def test_accuracy_ranks_descending_and_disagreement_is_reported():
    cells = [make_results("he", SCORES), make_results("nox", SCORES + 1)]
    cells[0].scores["accuracy"], cells[1].scores["accuracy"] = SCORES + 0.5, SCORES + 0.7
    (by_accuracy,) = make_tables(cells, "metric=accuracy")
    estimate, low, high = by_accuracy.leader.median
    assert (
        by_accuracy.leader.name == "nox"
        and low < estimate == pytest.approx(0.85)
        and estimate < high
    )
    message = answers.build_answer(make_tables(cells)[0]).details
    assert "By accuracy, nox leads (85.00% against 65.00%), and is shown" in message
