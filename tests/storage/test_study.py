import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import (
    CASES,
    ROOT,
    SMALL_MNIST,
    make_tables,
    read_csv,
    read_study,
)

from initlab.report.answers import build_answer
from initlab.storage.cell_results import merge_records
from initlab.storage.schema import serialize_record
from initlab.storage.study import Study, read_record


def test_default_study_names_are_unique():
    assert len({Study("results", None).name for _ in range(20)}) == 20


def test_duplicate_record_counts_once(train):
    train(*SMALL_MNIST, "study=s", "networks=3")
    (path,) = Path("results/s/cells").iterdir()
    path.with_name("copy.json").write_bytes(path.read_bytes())
    assert [len(cell.scores["amse"]) for cell in read_study("s").values()] == [3]


@pytest.mark.parametrize(
    "damage",
    [
        lambda t: t[:500],
        lambda t: "",
        lambda t: "[]",
        lambda t: t.replace('"amse":[0.', '"amse":[1.'),
    ],
)
def test_damaged_record_is_reported_and_retrained(train, analyze, damage):
    train(*SMALL_MNIST, "study=s", "networks=3", "activation=swish")
    (path,) = Path("results/s/cells").iterdir()
    path.write_text(damage(path.read_text()))
    assert f"{path} is damaged" in analyze(fails=True).err
    assert (
        f"{path} is damaged" in train(*SMALL_MNIST, "study=s", "networks=3", "activation=swish").out
    )
    assert [len(cell.scores["amse"]) for cell in read_study("s").values()] == [3]


def test_newer_format_is_rejected_and_unmodified(train, analyze):
    train(*SMALL_MNIST, "study=s", "networks=1")
    (path,) = Path("results/s/cells").iterdir()
    path.write_text(json.dumps({"format": 4}))
    for result in (analyze(fails=True), train(*SMALL_MNIST, "study=s", fails=True)):
        assert f"{path} is in format 4" in result.err
    assert path.exists()


def test_format_1_study_opens_completely(analyze):
    """The fixture must never be regenerated: every release must open it unchanged."""
    fixtures = ROOT / "tests/fixtures"
    analyze(f"results_dir='{fixtures}'", "study=format_1", "out=out")
    rows = read_csv("out/networks.csv")
    assert len(rows) == 24 and {row["init"] for row in rows} == {"he", "orthogonal"}
    stored_scores = [
        amse
        for path in fixtures.glob("format_1/cells/*.json")
        for amse in json.loads(path.read_text())["networks"]["amse"]
    ]
    assert None in stored_scores
    assert sorted(float(row["amse"]) for row in rows) == sorted(a or np.inf for a in stored_scores)
    assert all(Path("out", f"{name}.png").exists() for name in ("curves", "layers", "densities"))


def test_format_1_study_can_be_extended(train):
    """This fails if a release changes how cells are identified, or their random streams."""
    shutil.copytree(ROOT / "tests/fixtures/format_1", "results/s")
    rows = ("dataset.train_rows=[0,2000]", "dataset.test_rows=[2000,2500]")
    cell = ("model=standard", "model.output=linear", "model.hidden=[8]", "networks=7", *rows)
    assert "skipping 6" in train(*cell, "study=s").out
    train(*cell, "study=fresh")
    old = read_study("s")["mnist relu he optimizer.lr=0.045"]
    assert read_study("fresh")["mnist relu he"].scores["amse"] == pytest.approx(
        old.scores["amse"], rel=1e-3
    )


def assert_resumes(train, fixture, cells, message):
    """No stored network is retrained, and a new study reproduces the stored scores."""
    shutil.copytree(ROOT / "tests/fixtures" / fixture, "results/s")
    assert message in train(*cells, "study=s").out
    train(*cells, "study=fresh")
    for name, old in read_study("s").items():
        assert read_study("fresh")[name].scores["amse"] == pytest.approx(
            old.scores["amse"], rel=1e-4
        )


def test_format_1_builtin_initializers_resume(train):
    cells = (
        *("-m", "init=kumar,lsuv,orthogonal,lecun,glorot_normal,he_uniform", "optimizer=adam"),
        *("model.hidden=[8]", "dataset.train_rows=[0,500]", "dataset.test_rows=[500,700]"),
        *("dataset.shuffle=true", "networks=2"),
    )
    assert_resumes(train, "format_1_built_in", cells, "training 0 networks in 6 cells, skipping 12")


def test_format_1_table_study_opens_and_is_not_pooled(train, analyze):
    shutil.copytree(ROOT / "tests/fixtures/format_1_table", "results/s")
    shutil.copy(CASES / "tables/rings.csv", ".")
    assert "rings.csv, relu: " in analyze().out
    old = read_csv("results/s/report/networks.csv")
    assert len(old) == 6 and all(row["test_loss"] == row["amse"] for row in old)
    table = "dataset=table", "dataset.path=rings.csv", "dataset.target=ring", "protocol=paper"
    assert "skip" not in train("-m", "init=he,nox", *table, "networks=3", "study=s").out
    assert len(read_study("s")) == 4 and ": 12 networks." in analyze().out
    assert len(read_csv("results/s/report/comparisons.csv")) == 2


@pytest.mark.parametrize("fixture", ["format_2_modules", "format_2_import_paths_fair"])
def test_format_2_fair_study_opens_completely(analyze, fixture):
    analyze(f"source='{ROOT}/tests/fixtures/{fixture}'", "out=out", "report=false")
    paths = ROOT.glob(f"tests/fixtures/{fixture}/cells/*.json")
    expected = [
        score for path in paths for score in json.loads(path.read_text())["networks"]["amse"]
    ]
    assert sorted(float(row["amse"]) for row in read_csv("out/networks.csv")) == sorted(expected)


def test_format_2_sequential_study_opens_and_is_not_pooled_with_trials(train, analyze):
    shutil.copytree(ROOT / "tests/fixtures/format_2_auto", "results/s")
    shutil.copy(CASES / "tables/rings.csv", ".")
    assert ": 80 networks." in analyze().out
    assert all(Path(f"results/s/report/{name}.png").exists() for name in ("rates", "validation"))
    rows = read_csv("results/s/report/networks.csv")
    assert {(row["looks"], len(row["amse_by_fold"].split())) for row in rows} == {("2 1", 2)}
    cells = (
        *("-m", "init=he,he_uniform", "dataset=table", "dataset.path=rings.csv", "study=s"),
        *("dataset.target=ring", "model.hidden=[8]", "dataset.folds=2", "trainer.max_steps=10"),
    )
    assert "skip" not in train(*cells, "networks=5").out
    sizes = sorted((cell.is_paired, len(cell)) for cell in read_study("s").values())
    assert sizes == [(False, 40)] * 2 + [(True, 5)] * 2
    analyze("report=false")
    assert len(read_csv("results/s/report/comparisons.csv")) == 2


def test_shared_search_of_format_2_never_gives_a_recommendation():
    cells = Study(ROOT / "tests/fixtures", "format_2_auto").read_cells()
    cells[0].scores["amse"] = cells[0].scores["amse"] / 10
    (table,) = make_tables(cells)
    assert build_answer(table).headline == "he is best at these learning rates."


def test_format_3_study_resumes(train):
    shutil.copy(CASES / "tables/rings.csv", ".")
    cells = (
        *("-m", "init=he,xavier", "dataset=table", "dataset.path=rings.csv", "dataset.target=ring"),
        *("model.hidden=[8]", "trainer.max_steps=10", "init.gain=auto", "networks=3"),
    )
    assert_resumes(train, "format_3", cells, "training 0 networks in 2 cells, skipping 6")


def test_identical_stored_networks_count_once():
    record = read_record(min((ROOT / "tests/fixtures/format_1_built_in/cells").iterdir()))
    assert len(merge_records([record])) == 2
    rows = np.zeros(20, int)
    record = replace(
        record,
        network_indices=np.arange(20),
        scores={name: values[rows] for name, values in record.scores.items()},
        train_losses=record.train_losses[rows],
        layer_statistics={name: values[rows] for name, values in record.layer_statistics.items()},
    )
    assert len(merge_records([record])) == 1


def test_cells_with_import_paths_in_their_identity_resume(train):
    cells = (
        *("-m", "init=fixup,default", "model=cnn,residual", "dataset=mnist1d", "protocol=paper"),
        *("model.hidden=[4,4]", "trainer.max_steps=5", "networks=2", "loss=cross_entropy"),
    )
    assert_resumes(
        train, "format_2_import_paths", cells, "training 0 networks in 4 cells, skipping 8"
    )


def test_default_initializer_on_paper_model_resumes(train):
    rows = ("dataset.train_rows=[0,500]", "dataset.test_rows=[500,700]")
    cells = ("init=default", "model.hidden=[4]", *rows, "networks=2")
    assert_resumes(
        train, "format_2_default_dense", cells, "training 0 networks in 1 cell, skipping 2"
    )


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/format_2*/cells/*.json")), ids=lambda path: path.name
)
def test_format_2_record_round_trips_without_loss(path):
    original, rewritten = (
        json.loads(path.read_text()),
        json.loads(serialize_record(read_record(path))),
    )
    assert rewritten == original | {"format": 3}
