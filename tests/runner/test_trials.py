"""Paired trials, with real training."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import RINGS, SMALL_MNIST, make_cell, read_csv, read_study, train_cells

import initlab
from initlab.backends.builtin import BuiltinBackend
from initlab.backends.model_factory import ModelFactory
from initlab.runner.trials import create_trial


def sample_he(weight, skipped_values):
    """He initialisation from a different position of the random stream."""
    torch.rand(skipped_values)
    initlab.he_(weight)


def test_false_verdict_rate_in_trained_a_a_tests():
    """Eight initialisers sample one distribution. `scripts/benchmark.py` has a larger version."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 8))
    y = (x[:, :4] ** 2).sum(1) > 3.4
    initializers = {f"copy{i}": partial(sample_he, skipped_values=1000 * i) for i in range(1, 9)}
    settings = {"model.hidden": [16], "trainer.max_steps": 40, "networks": 20, "seed": range(16)}
    comparisons = initlab.compare(initializers, (x, y), settings=settings).comparisons
    has_verdict = comparisons.verdict.isin(["better", "worse"]).groupby(comparisons.seed).any()
    assert len(has_verdict) == 16
    assert stats.binomtest(int(has_verdict.sum()), 16, 0.05, "greater").pvalue > 0.01


def test_initializers_share_split_batch_order_and_default_weights():
    cells = [make_cell(*RINGS, "model.norm=batch", f"init={name}") for name in ("he", "default")]
    first, second, other_trial = (
        create_trial(cells[0], 7),
        create_trial(cells[1], 7),
        create_trial(cells[0], 8),
    )
    factories = [ModelFactory(trial.cell, trial.split) for trial in (first, second, other_trial)]
    np.testing.assert_equal(vars(first.split), vars(second.split))
    assert torch.equal(factories[0].sample_batch, factories[1].sample_batch)
    assert first.model_seed == second.model_seed != other_trial.model_seed
    assert first.initializer_seed != second.initializer_seed
    assert not set(first.split.test) & set(other_trial.split.test)


def test_each_group_of_folds_tests_every_row_once_with_equal_training_sizes():
    cell = make_cell(*RINGS, "dataset.folds=3")
    splits = [create_trial(cell, index).split for index in range(6)]
    for group in (splits[:3], splits[3:]):
        assert sorted(np.concatenate([split.test for split in group])) == list(range(200))
    for split in splits:
        assert sorted([*split.train, *split.validation, *split.test]) == list(range(200))
    assert len({len(split.train) for split in splits}) == 1
    assert set(splits[0].test) != set(splits[3].test)


@pytest.mark.parametrize("dataset", ["mnist", "mnist1d"])
def test_fixed_test_set_resamples_only_validation_rows(dataset):
    cell = make_cell(f"dataset={dataset}", "protocol=fair")
    first, second = (create_trial(cell, index).split for index in range(2))
    np.testing.assert_array_equal(first.test, second.test)
    assert set(first.validation) != set(second.validation)
    assert not set(first.validation) & {*first.train, *first.test}


@pytest.mark.parametrize("model", ["model=standard", "model.norm=layer", "model.dropout=0.2"])
def test_trial_is_equal_alone_and_among_other_trials(model):
    cell = make_cell(
        *RINGS, model, "trainer.max_steps=10", "trainer.precision=64", "dataset.folds=3"
    )
    (alone,) = train_cells(cell, indices=[17])
    (together,) = train_cells(cell, indices=range(14, 20))
    assert alone.searches[0].selected_values == together.searches[3].selected_values
    assert alone.scores["test_loss"][0] == pytest.approx(together.scores["test_loss"][3], rel=1e-6)


def test_trials_with_different_rows_and_learning_rates_are_one_population(monkeypatch):
    populations = []
    fit_population = BuiltinBackend.fit_population

    def record_population(backend, task, fit_specs):
        populations.append(fit_specs)
        return fit_population(backend, task, fit_specs)

    monkeypatch.setattr(BuiltinBackend, "fit_population", record_population)
    monkeypatch.setattr("initlab.core.resources.get_worker_count", lambda: 1)
    overrides = (*RINGS, "trainer.max_steps=10", "dataset.folds=3")
    train_cells(make_cell(*overrides), make_cell(*overrides, "init=nox"), indices=range(5))
    assert len(populations[0]) == 2 * 5 * 3
    assert len({fit.trial.split.key for fit in populations[0]}) == 5
    assert len({fit.lr for fit in populations[0]}) == 15


def test_test_labels_do_not_affect_selection(flowers):
    lines = [flowers[0], *np.random.default_rng(0).permutation(flowers[1:])]
    swapped_lines = [x.replace("red", "BLUE").replace("blue", "red") for x in lines[1:31]]
    overrides = (
        *("dataset=table", "dataset.path=t.csv", "dataset.target=kind", "trainer.max_steps=40"),
        *(
            "dataset.test_rows=[0,30]",
            "dataset.train_rows=[30,150]",
            "init.gain=auto",
            "networks=4",
        ),
    )
    records = []
    for test_lines in (lines[1:31], swapped_lines):
        Path("t.csv").write_text("\n".join([lines[0], *test_lines, *lines[31:]]))
        records += train_cells(make_cell(*overrides))
    original, swapped = records
    assert original.searches == swapped.searches
    assert original.searches[0].selected_values.keys() == {"lr", "gain"}
    for name in ("selected_steps", "validation_losses", "train_losses"):
        np.testing.assert_array_equal(getattr(original, name), getattr(swapped, name))
    assert min(original.scores["accuracy"]) > 0.9 and max(swapped.scores["accuracy"]) < 0.6


def test_test_labels_of_a_random_split_affect_only_other_trials():
    """The labels change after the splits are sampled, because the splits are stratified by them."""
    cells = [make_cell(*RINGS, "trainer.max_steps=30", "networks=2") for _ in range(2)]
    dataset, test_indices = cells[1].dataset, cells[1].splits[0].test
    dataset.targets[test_indices] = 1 - dataset.targets[test_indices]
    dataset.encoding_cache.clear()
    original, changed = (train_cells(cell)[0] for cell in cells)
    assert original.searches[0] == changed.searches[0]
    assert original.selected_steps[0] == changed.selected_steps[0]
    assert original.searches[1] != changed.searches[1]


def test_deterministic_initializer_gets_every_trial_and_a_verdict():
    x = np.random.default_rng(0).normal(size=(300, 4))
    initializers = {"zero": lambda weight: weight.zero_(), "large": initlab.Formula("normal", "30")}
    settings = {"model.hidden": [], "trainer.max_steps": 20, "optimizer.lr": 0.1, "networks": 10}
    result = initlab.compare(initializers, (x, x[:, 0] > 0), settings=settings)
    assert result.summary.networks.tolist() == [10, 10] and result.summary.init[0] == "zero"
    assert result.networks.query("init == 'zero'").test_loss.nunique() == 10
    assert result.comparisons.verdict[0] in ("better", "worse")


def test_extension_equals_single_run_and_csv_gives_same_verdicts(train, analyze):
    sweep = ("-m", "init=he,xavier", *RINGS, "trainer.max_steps=20", "trainer.precision=64")
    train(*sweep, "networks=3", "study=s")
    train(*sweep, "networks=6", "study=s")
    train(*sweep, "networks=6", "study=fresh")
    for label, cell in read_study("s").items():
        expected = read_study("fresh")[label]
        assert cell.scores["test_loss"] == pytest.approx(expected.scores["test_loss"], rel=1e-6)
        np.testing.assert_equal(cell.hyperparameters, expected.hyperparameters)
        assert cell.looks == [None, None]

    out = " ".join(analyze("study=s", "out=a").out.split())
    assert "6 trials, each with its own split and learning rate" in out
    assert all(Path(f"a/{name}.pdf").exists() for name in ("rates", "validation"))
    rows = read_csv("a/networks.csv")
    assert [row["trial"] for row in rows] == list("012345") * 2
    assert len({row["lr"] for row in rows[:6]}) == 6 and {row["gain"] for row in rows} == {"1.0"}
    analyze("source=a/networks.csv", "out=b", "report=false")
    for name in ("networks.csv", "comparisons.csv"):
        assert read_csv(f"a/{name}") == read_csv(f"b/{name}")


def test_sweep_can_mix_paper_and_fair_defaults(train):
    train("-m", "protocol=paper,fair", *SMALL_MNIST, "trainer.max_steps=5", "study=s")
    sizes = {cell.is_paired: len(cell) for cell in read_study("s").values()}
    assert sizes == {False: 20, True: 5}


def test_tuning_reverses_xavier_against_plutonian(train, analyze):
    sweep = "init=xavier,plutonian", "activation=swish", "model=standard", "study=s"
    train("-m", *sweep, "optimizer.lr=0.045,auto", "networks=10")
    out = analyze("report=false").out
    fixed_answer, tuned_answer = out.split("optimizer.lr=auto: ")
    assert "plutonian is best at this learning rate." in fixed_answer
    assert "Use xavier (±1/√n)." in tuned_answer and out.count("Use ") == 1
    assert "study=s networks=10 optimizer.lr=auto\n" in out


@pytest.mark.reference
@pytest.mark.parametrize(
    ("file", "target", "min_accuracy"), [("digits", "target", 0.96), ("adult", "income", 0.845)]
)
def test_default_settings_reach_expected_accuracy_on_real_tables(
    reference, file, target, min_accuracy
):
    overrides = f"dataset.path='{reference}/tables/{file}.csv.gz'", f"dataset.target={target}"
    (record,) = train_cells(make_cell("dataset=table", *overrides), indices=range(10))
    assert np.median(record.scores["accuracy"]) >= min_accuracy
