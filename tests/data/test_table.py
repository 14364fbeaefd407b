import gzip
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CASES,
    SHORT_TRAINING,
    make_cell,
    make_config,
    train_cells,
)

from initlab.core.errors import InputError
from initlab.data import splits, table
from initlab.data.description import describe_dataset
from initlab.data.encoding import encode_split
from initlab.data.numbers import fold_text, parse_number
from initlab.runner.planning import build_cell
from initlab.storage.schema import serialize_record


def list_overrides(path, *overrides):
    return "dataset=table", f"dataset.path='{path}'", "dataset.target=kind", *overrides


def make_table_cell(path, *overrides):
    return make_cell(*list_overrides(path, *overrides))


def load_table(content, *overrides, name="t.csv"):
    """Return the arrays and the description of the single split of protocol=paper."""
    if content is not None:
        Path(name).write_bytes(
            content if isinstance(content, bytes) else "\n".join(content).encode()
        )
    config = make_config(*list_overrides(name, "protocol=paper", *overrides))
    dataset = table.load_dataset(config.dataset)
    (split,) = build_cell(config, dataset).splits
    data = encode_split(dataset, split)
    return SimpleNamespace(
        description="\n".join(describe_dataset(dataset, [split], data)),
        numbers=data.inputs.numbers,
        codes=data.inputs.codes,
        targets=data.targets,
        raw_targets=dataset.targets,
        features=data.input_count,
        classes=data.class_count,
        train=split.train,
        test=split.test,
    )


def load_case(name, target="label", *overrides):
    return load_table(None, f"dataset.target={target}", *overrides, name=CASES / "tables" / name)


def assert_same(a, b):
    for part in ("numbers", "codes", "targets", "train", "test"):
        np.testing.assert_array_equal(getattr(a, part), getattr(b, part))


def edit_cell(lines, row, column, value):
    cells = lines[row].split(",")
    cells[column] = value
    return [*lines[:row], ",".join(cells), *lines[row + 1 :]]


def test_split_is_stratified_and_file_is_described(flowers):
    dataset = load_table(flowers)
    assert np.bincount(dataset.targets[dataset.test]).tolist() == [10, 10, 10]
    assert sorted([*dataset.train, *dataset.test]) == list(range(150))
    for fact in ("150 rows", "3 classes", "numeric: length, width", "soil (3)", "id (an ID)"):
        assert fact in dataset.description


def test_encoding_depends_only_on_training_rows(flowers):
    clean = load_table(flowers)
    row, other = clean.test[0], clean.train[0]
    changed = load_table(edit_cell(edit_cell(flowers, row + 1, 1, "9999"), row + 1, 3, "lava"))
    np.testing.assert_array_equal(changed.numbers[clean.train], clean.numbers[clean.train])
    assert clean.numbers[clean.train].mean(0) == pytest.approx([0, 0], abs=1e-6)
    assert clean.numbers[clean.train].std(0) == pytest.approx([1, 1])
    assert changed.codes[row, 0] == 0 < changed.codes[other, 0] and changed.features == 5


def test_missing_values_are_imputed_and_unlabelled_rows_excluded(flowers):
    lines = edit_cell(flowers, 150, 4, "")
    row = load_table(lines).train[0]
    dataset = load_table(edit_cell(edit_cell(lines, row + 1, 1, " ?"), row + 1, 3, "NA"))
    assert dataset.numbers[row, 0] == 0 and "soil (4)" in dataset.description
    assert (
        149 not in [*dataset.train, *dataset.test] and "1 row with no target" in dataset.description
    )


FORMAT_VARIANTS = {
    "semicolons": lambda lines: [line.replace(",", ";") for line in lines],
    "tabs": lambda lines: [line.replace(",", "\t") for line in lines],
    "title": lambda lines: ["Flowers, by kind, 2026", "", *lines],
    "spreadsheet title": lambda lines: ["kind,,,,", ",,,,", *lines, ",,,,"],
    "blank rows": lambda lines: [x for line in lines for x in (line, "", "  ")],
    "bom and crlf": lambda lines: ("\ufeff" + "\r\n".join(lines)).encode(),
    "padding": lambda lines: [line.replace(",", " ,\u00a0") for line in lines],
    "quotes": lambda lines: ['"' + line.replace(",", '","') + '"' for line in lines],
    "letter case": lambda lines: [x if i % 2 else x.upper() for i, x in enumerate(lines)],
    "trailing commas": lambda lines: [line + "," for line in lines],
    "hash and apostrophes": lambda lines: [
        x.replace("clay", "#'clay").replace("peat", "peat'") for x in lines
    ],
    "some trailing commas": lambda lines: [x + "," * (i % 3) for i, x in enumerate(lines)],
    "mixed line endings": lambda lines: "".join(
        x + ("\n", "\r\n", "\r")[i % 3] for i, x in enumerate(lines)
    ).encode(),
    "utf-16": lambda lines: "\r\n".join(lines).replace(",", "\t").encode("utf-16"),
    "aligned by spaces": lambda lines: ["".join(f"{c:>9}" for c in x.split(",")) for x in lines],
    "invisible padding": lambda lines: [
        x + "\t\u200b\u3000\u202f"[i % 4] for i, x in enumerate(lines)
    ],
    "decimal commas": lambda lines: [x.replace(",", ";").replace(".", ",") for x in lines],
    "currency and units": lambda lines: [
        lines[0],
        *("{},${},{} kg,{},{}".format(*x.split(",")) for x in lines[1:]),
    ],
    "a total and a remark": lambda lines: [
        *lines,
        "Total,1050,4000,,",
        "",
        "Source: our own survey",
    ],
    "header repeated": lambda lines: [*lines[:70], lines[0], *lines[70:]],
    "row names from R": lambda lines: [lines[0].removeprefix("id,"), *lines[1:]],
    "code block": lambda lines: ["```csv", *lines, "```", ""],
    "full stop": lambda lines: [*lines[:-1], lines[-1] + "."],
    "sep line": lambda lines: ["sep=;", *(x.replace(",", ";") for x in lines)],
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variant_equals_clean_file(flowers, variant):
    assert_same(load_table(FORMAT_VARIANTS[variant](flowers)), load_table(flowers))


def test_legacy_encoding_must_be_named(flowers):
    content = "\n".join(flowers).replace("sand", "sablé€").encode("cp1252")
    assert_same(load_table(content, "dataset.encoding=cp1252"), load_table(flowers))
    with pytest.raises(InputError, match=r"dataset\.encoding=cp1252"):
        load_case("cp1252.csv")


def test_gzip_parquet_and_glob_characters_in_file_name(flowers):
    clean = load_table(flowers)
    assert_same(load_table(gzip.compress("\n".join(flowers).encode()), name="t.csv.gz"), clean)
    pd.read_csv("t.csv").to_parquet("t.parquet")
    assert_same(load_table(None, name="t.parquet"), clean)
    Path("a1.csv").write_text("decoy")
    assert_same(load_table(flowers, name="a[1].csv"), clean)


def test_workbook_with_title_and_second_sheet(flowers):
    clean = load_table(flowers)
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"read me": ["a", "b"]}).to_excel(book, sheet_name="notes")
        pd.read_csv("t.csv").to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    assert_same(load_table(None, name="t.xlsx"), clean)
    with pd.ExcelWriter("t.xlsx", mode="a") as book:
        pd.read_csv("t.csv")[::2].to_excel(book, sheet_name="half")
    with pytest.raises(InputError, match="sheets data, half"):
        load_table(None, name="t.xlsx")
    assert "75 rows" in load_table(None, "dataset.sheet=half", name="t.xlsx").description


@given(
    st.integers(-(10**11), 10**11),
    st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]),
    st.sampled_from(["{}", "{} €", "${}"]),
)
def test_formatted_amount_round_trips(cents, marks, form):
    text = form.format(f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks)))
    assert (
        parse_number(fold_text(text), "comma" if marks[1] == "," else "point").value == cents / 100
    )


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda f: edit_cell(f, 70, 2, "wide"), [], "'width'.*row 70 has 'wide'"),
        (lambda f: edit_cell(f, 70, 2, "12%"), [], "'width'.*mixes units"),
        (lambda f: edit_cell(f, 70, 2, '"1,2"'), [], "'width'.*row 70 has '1,2'"),
        (lambda f: edit_cell(f, 70, 2, "inf"), [], "'width'.*infinite in data row 70"),
        (lambda f: edit_cell(f, 70, 4, '"red'), [], "quote left open"),
        (lambda f: edit_cell(f, 70, 2, "1,2"), [], "header's 5 cells: 70,"),
        (lambda f: [*f, "151,1"], [], "header's 5 cells: 151,1"),
        (lambda f: edit_cell(f, 0, 2, "Length"), [], "'length' twice"),
        (lambda f: f, ["dataset.target=colour"], "id, length, width, soil, kind"),
        (lambda f: f, ["dataset.drop=[size]"], "dataset.drop 'size'"),
        (lambda f: f[1:], [], "seems to have no header"),
        (lambda f: f, ["dataset.task=regression"], "'kind' is text"),
        (lambda f: f, ["dataset.drop=[length,width,soil]"], "no usable inputs"),
        (lambda f: f[:40], [], "only one class"),
        (lambda f: f[:1], [], "at least 5 rows"),
        (lambda f: [], [], "is empty"),
        (lambda f: b"\x89PNG\0\0\x81\x8d", [], "not utf-8 text"),
    ],
)
def test_invalid_file_raises_input_error(flowers, change, overrides, message):
    with pytest.raises(InputError, match=message):
        load_table(change(flowers), *overrides)


def test_free_text_is_dropped_and_sparse_column_is_numeric():
    rows = [f"note {i},{i % 7 if i > 40_000 else ''},{i % 2}" for i in range(41_000)]
    dataset = load_table(["note,late,kind", *rows], "dataset.group_column=false")
    assert dataset.features == dataset.numbers.shape[1] == 1 and "free text" in dataset.description
    with pytest.raises(InputError, match="10,000 inputs"):
        load_table(None, "dataset.categorical=[note]")


def test_row_number_with_gaps_is_id_unless_kept(flowers):
    lines = [flowers[0].replace("id", "no"), *flowers[1:60], *flowers[70:]]
    assert "no (an ID)" in load_table(lines).description
    assert "numeric: no, length" in load_table(lines, "dataset.keep=[NO]").description


def test_row_limit_is_enforced(flowers, monkeypatch):
    monkeypatch.setattr("initlab.data.raw_table.MAX_ROWS", 149)
    with pytest.raises(InputError, match="limit of 149 rows"):
        load_table(flowers)


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=80), st.floats(0.01, 0.99), st.integers(0, 9)
)
def test_stratified_split_partitions_rows_and_trains_on_every_class(labels, fraction, seed):
    strata = np.array(labels)
    train, test = splits.split_stratified(np.arange(len(labels)), strata, fraction, [seed])
    assert sorted([*train, *test]) == list(range(len(labels)))
    for label in set(labels):
        assert label in strata[train]
        assert abs((strata[test] == label).sum() - fraction * labels.count(label)) <= 1


def test_small_file_sorted_by_class_learns(flowers):
    load_table(flowers)
    (record,) = train_cells(make_table_cell("t.csv", "protocol=paper"))
    assert record.settings["model"] == "standard" and record.settings["model.output"] == "linear"
    assert record.curve_steps[-1] >= 250 and min(record.scores["accuracy"]) > 0.9
    assert "pink" not in serialize_record(record) and "clay" not in serialize_record(record)


def test_regression_learns(flowers):
    load_table(flowers)
    (record,) = train_cells(
        make_table_cell("t.csv", "dataset.target=length", "optimizer.lr=0.05", "networks=20")
    )
    assert np.median(record.scores["amse"]) < 0.15 and np.isnan(record.scores["accuracy"]).all()


@pytest.mark.parametrize(
    "numbers", [np.arange(150) * 10 + 1000, 9000 - np.arange(150) * 7, np.arange(150) / 4]
)
def test_evenly_spaced_column_is_ambiguous(flowers, numbers):
    rest = [line.partition(",")[2] for line in flowers]
    lines = [f"{first},{line}" for first, line in zip(["sample", *numbers], rest, strict=True)]
    with pytest.raises(InputError, match=r"'sample'.*dataset\.drop or in dataset\.keep"):
        load_table(lines)
    assert_same(load_table(lines, "dataset.drop=[sample]"), load_table(flowers))


def test_shuffled_row_number_is_never_a_default_input(flowers):
    lines = [flowers[0].replace("id", "n"), *np.random.default_rng(0).permutation(flowers[1:])]
    with pytest.raises(InputError, match=r"'n'.*dataset\.drop or in dataset\.keep"):
        load_table(lines)


def test_pandas_index_does_not_leak_and_noise_has_no_winner(train, analyze):
    noise = list_overrides(CASES / "tables/noise_shuffled.parquet", "dataset.target=label")
    assert "pandas' index" in train("-m", "init=he,xavier", *noise, "trainer.max_steps=100").out
    out = analyze("report=false").out
    assert "\nNothing learned." in out and "initlab.initialize" not in out


def test_ambiguous_thousands_separator_requires_decimal():
    with pytest.raises(InputError, match=r"'miete'.*ambiguous.*4\.280"):
        load_case("euro_thousands.csv", "miete")
    loaded = load_case("euro_thousands.csv", "miete", "dataset.decimal=comma")
    assert loaded.raw_targets[:3].tolist() == [4280, 529, 2376] and not loaded.classes


def test_other_columns_resolve_thousands_separator():
    rows = [f"{i % 7},5;{i + 1}.{i:03}" for i in range(40)]
    assert load_table(["x;kind", *rows]).raw_targets[:2].tolist() == [1000, 2001]


@pytest.mark.parametrize("protocol", ["paper", "fair"])
def test_single_outlier_does_not_change_scores(protocol):
    def compute_median_amse(name):
        overrides = list_overrides(
            CASES / "tables" / name, "dataset.target=label", f"protocol={protocol}"
        )
        return np.median(
            train_cells(make_cell(*overrides, "optimizer.lr=0.045", "networks=20"))[0].scores[
                "amse"
            ]
        )

    assert compute_median_amse("sentinel.csv") == pytest.approx(
        compute_median_amse("sentinel_clean.csv"), abs=0.03
    )


def test_rare_binary_feature_survives_scaling():
    loaded = load_table(
        ["flag,x,kind", *(f"{int(i % 100 == 3)},{i % 7},{i % 2}" for i in range(400))],
        "dataset.group_column=false",
    )
    assert loaded.numbers[3, 0] == 5 and abs(loaded.numbers[4, 0]) < 0.2


def test_task_is_inferred_or_requested(flowers):
    assert (
        not load_case("cont_int.csv").classes
        and not load_table(flowers, "dataset.target=length").classes
    )
    assert load_table(["x,kind", *(f"{i % 11},{i % 3}" for i in range(90))]).classes == 3
    letters = ["x,kind", *(f"{i % 11},{i % 26}" for i in range(520))]
    with pytest.raises(InputError, match=r"regression or classification.*dataset\.task"):
        load_table(letters)
    assert load_table(letters, "dataset.task=classification").classes == 26


def test_total_row_is_excluded():
    loaded = load_case("total_reg.csv", "y")
    assert "which is Total" in loaded.description and len(loaded.raw_targets) == 200
    unlabelled = ["x,kind", *(f"{i * 7 % 11},{i * 1.5}" for i in range(40)), ",1170"]
    assert "holds the sums" in load_table(unlabelled).description


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rare.csv", "tested on under 5 rows: fraud"),
        ("dups.csv", "test rows are copies of training"),
    ],
)
def test_test_set_weakness_appears_in_terminal_and_report(train, analyze, name, message):
    overrides = list_overrides(
        CASES / "tables" / name,
        "dataset.target=label",
        *SHORT_TRAINING[:2],
        "networks=2",
        "dataset.group_column=false",
    )
    assert message in train(*overrides, "study=s").out and message in analyze().out
    assert message in Path("results/s/report/report.html").read_text()


def test_untested_class_is_reported():
    assert "never tested: fraud" in load_case("rare.csv").description


def test_column_of_unique_codes_is_dropped():
    assert (
        "voucher (an ID or free text)" in load_case("mixed_code_column.csv", "outcome").description
    )


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("table.xlsx", "label", "numeric: x, z"),
        ("mixedeol.csv", "label", "200 rows"),
        ("spaces.data", "y", "numeric: a, b"),
        ("row_names.csv", "y", "unnamed_1 (an ID)"),
    ],
)
def test_other_file_formats_are_read(name, target, message):
    loaded = load_case(name, target)
    assert message in loaded.description and loaded.classes == 2


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("no_header.data", "no", "no header.*dataset.header=false"),
        ("row_names.csv", "why", "which has: unnamed_1, a, b, y"),
        ("tiny.arff", "y", "ARFF format"),
    ],
)
def test_error_names_the_cause(name, target, message):
    with pytest.raises(InputError, match=message):
        load_case(name, target)


def test_blank_last_header_does_not_shift_columns(flowers):
    lines = [flowers[0] + ",", *(f"{line},{index % 7}" for index, line in enumerate(flowers[1:]))]
    assert "numeric: length, width, unnamed_6" in load_table(lines).description


def test_headerless_file_has_numbered_columns():
    assert "30 rows" in load_case("no_header.data", "3", "dataset.header=false").description


def test_each_fold_has_separate_rows_and_scaling(flowers):
    load_table(flowers)
    cell = make_table_cell("t.csv")
    assert sorted(np.concatenate([split.test for split in cell.splits])) == list(range(150))
    for split in cell.splits:
        data = encode_split(cell.dataset, split)
        assert sorted([*split.train, *split.validation, *split.test]) == list(range(150))
        assert np.bincount(data.targets[split.test]).tolist() == [10, 10, 10]
        assert data.inputs.numbers[split.train].mean(0) == pytest.approx([0, 0], abs=1e-6)


def test_mnist_validates_on_unused_rows():
    (split,) = make_cell("trainer.select=best").splits
    spans = [(rows[0], rows[-1] + 1) for rows in (split.train, split.validation, split.test)]
    assert spans == [(0, 25_000), (25_000, 30_000), (50_000, 60_000)]


def test_trials_have_equal_input_columns_and_ignore_those_that_training_lacks():
    lines = [
        "flag,x,color,kind",
        *(f"{int(i == 3)},{i % 7},{'red' if i == 3 else 'ab'[i % 2]},{i % 3}" for i in range(90)),
    ]
    Path("t.csv").write_text("\n".join(lines))
    cell = make_table_cell("t.csv")
    for split in cell.splits:
        inputs = encode_split(cell.dataset, split).inputs
        assert inputs.shape == (5,)
        assert (inputs.numbers[3, 0] != 0) == (inputs.codes[3, 0] != 0) == (3 in split.train)
