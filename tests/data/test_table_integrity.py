"""No useful column is dropped, no target is changed, and related rows stay together."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import CASES, make_cell

import initlab
from initlab.data.encoding import encode_split


def compute_accuracy(name, **settings):
    settings = {f"dataset.{key}": value for key, value in settings.items()}
    settings |= {"networks": 5, "optimizer.lr": 0.1}
    result = initlab.compare("he", CASES / "tables" / name, "label", settings=settings)
    return result.networks.accuracy.mean()


def load_file(path, target="label", *overrides):
    return make_cell(
        "dataset=table", f"dataset.path='{path}'", f"dataset.target={target}", *overrides
    )


def load_case(name, *arguments):
    return load_file(CASES / "tables" / name, *arguments)


def load_frame(frame, *overrides):
    return make_cell("dataset=table", "dataset.target=label", *overrides, dataset__in_memory=frame)


def get_inputs(cell):
    return encode_split(cell.dataset, cell.splits[0]).inputs


@pytest.mark.parametrize("name", ["minus_sign.csv", "sorted_feature.csv", "dates.csv"])
def test_useful_column_is_a_numeric_input(name):
    assert compute_accuracy(name) > 0.9


def test_related_rows_stay_on_one_side():
    assert compute_accuracy("duplicate_rows.csv") == pytest.approx(0.5, abs=0.15)
    assert compute_accuracy("patients.csv", group_column="patient") == pytest.approx(0.5, abs=0.2)
    patients = pd.read_csv(CASES / "tables/patients.csv").patient.to_numpy()
    for split in load_case("patients.csv", "label", "dataset.group_column=patient").splits:
        parts = [set(patients[rows]) for rows in (split.train, split.validation, split.test)]
        assert sum(map(len, parts)) == len(set.union(*parts)) == len(set(patients))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("counts.csv", ["visits"], "dataset.task=regression"),
        ("patients.csv", [], "dataset.group_column=patient"),
        ("patients.csv", ["label", "dataset.drop=[patient]"], "dataset.group_column=patient"),
        ("shift_jis.csv", [], r"line 2 .*\\x83.*dataset.encoding=cp1252"),
        ("unclosed_quote.tsv", [], "quote in line 7 "),
    ],
)
def test_ambiguous_file_names_the_key_or_line(name, arguments, message):
    with pytest.raises((AssertionError, initlab.InputError), match=message):
        load_case(name, *arguments)


def test_encoding_and_mixed_whitespace():
    assert (
        len(load_case("shift_jis.csv", "label", "dataset.encoding=shift_jis").dataset.class_names)
        == 4
    )
    notes = get_inputs(load_case("spaces_and_tab.data", "1", "dataset.header=false")).notes
    assert notes[0] == "numeric: 2, 3" and " 4 (" in notes[1]


def test_quoted_line_breaks_in_free_text_are_accepted():
    frame = pd.DataFrame(
        {"x": np.arange(30) % 7, "text": "one, two\nthree", "label": ["a", "b"] * 15}
    )
    frame.assign(z=np.sqrt(np.arange(30))).to_csv("t.csv", index=False)
    assert len(load_file("t.csv").dataset.targets) == 30


def test_targets_are_only_shifted_and_scaled():
    cell = load_case("long_tail.csv", "claim")
    claims, split = pd.read_csv(CASES / "tables/long_tail.csv").claim.to_numpy(), cell.splits[0]
    expected = (claims - claims[split.train].mean()) / claims[split.train].std()
    np.testing.assert_allclose(encode_split(cell.dataset, split).targets, expected)


def test_declared_categories_are_respected():
    frame = pd.DataFrame({"x": np.sqrt(np.arange(60)), "code": pd.Categorical([1, 2, 30] * 20)})
    frame["label"] = pd.Categorical(["NA", "na", "EU", "eu"] * 15)
    cell = load_frame(frame)
    assert "categorical: code (3)" in get_inputs(cell).notes and len(cell.dataset.class_names) == 4
    frame.astype({"code": str}).astype({"code": "category"}).to_parquet("t.parquet")
    assert "categorical: code (3)" in get_inputs(load_file("t.parquet")).notes


def test_text_with_many_repeated_values_is_kept():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"town": [f"t{i % 300}" for i in range(3_000)], "label": rng.random(3_000)}
    )
    assert get_inputs(load_frame(frame)).category_count == 300


@pytest.mark.parametrize(
    "date_format", ["%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y"]
)
def test_date_spelling_gives_the_same_inputs(date_format):
    frame = pd.read_csv(CASES / "tables/dates.csv", parse_dates=["day"])
    frame.to_csv("t.csv", index=False, date_format=date_format)
    np.testing.assert_allclose(
        get_inputs(load_file("t.csv")).numbers, get_inputs(load_frame(frame)).numbers
    )


def test_ambiguous_dates_require_a_format():
    Path("t.csv").write_text(
        "day,label\n" + "".join(f"{i % 12 + 1}/{i // 12 + 1}/2020,{i % 2}\n" for i in range(48))
    )
    with pytest.raises(AssertionError, match=r"dataset\.date_format"):
        load_file("t.csv")
    assert get_inputs(load_file("t.csv", "label", "dataset.date_format='%d/%m/%Y'")).shape == (1,)


@pytest.mark.parametrize("fold_count", [1, 3])
def test_earliest_rows_train_and_latest_rows_test(fold_count):
    days = pd.read_csv(CASES / "tables/dates.csv").day.to_numpy()
    cell = load_case("dates.csv", "label", "dataset.time_column=day", f"dataset.folds={fold_count}")
    for split in cell.splits:
        assert days[split.train].max() < days[split.validation].min()
        assert days[split.validation].max() < days[split.test].min()
    assert days[cell.splits[-1].test].max() == days.max()


@pytest.mark.parametrize("name", ["rank", "price_index"])
def test_column_that_resembles_an_index_is_never_dropped_silently(name):
    values = np.random.default_rng(0).permutation(200) ** (1 if name == "rank" else 2)
    frame = pd.DataFrame({name: values, "x": np.arange(200) % 7, "label": values > values.mean()})
    with pytest.raises((AssertionError, initlab.InputError), match=r"dataset\.keep"):
        load_frame(frame)
    assert get_inputs(load_frame(frame, f"dataset.keep=[{name}]")).shape == (2,)


def test_group_folds_test_every_row_once_and_reject_a_leaking_test_set():
    overrides = ("patients.csv", "label", "dataset.group_column=patient")
    test_rows = np.concatenate([split.test for split in load_case(*overrides).splits])
    assert sorted(test_rows) == list(range(240))
    with pytest.raises(initlab.InputError, match="both the training and the test rows"):
        load_case(*overrides, "dataset.train_rows=[0,101]", "dataset.test_rows=[101,240]")
    with pytest.raises(initlab.InputError, match="too few groups"):
        load_case(*overrides, "dataset.folds=100")
