"""Parse results from any tool: rows of runs, or one column for each arm."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from initlab.analysis import paper, results_runs
from initlab.analysis.arms import get_sort_key
from initlab.analysis.evidence import EVIDENCE_COLUMNS, TRIAL_COLUMNS, restore_evidence
from initlab.analysis.results_columns import (
    find_arm_column,
    find_score_column,
    find_setting_columns,
    get_metric_name,
    is_metric_name,
    is_mostly_numeric,
    is_networks_csv,
    may_hold_scores,
    slugify,
)
from initlab.analysis.results_runs import RunColumns, Texts
from initlab.core.config import AnalysisConfig
from initlab.core.errors import InputError, require
from initlab.core.metrics import METRICS, TEST_LOSS, VALIDATION_LOSS
from initlab.core.settings import AXES, compute_digest, exclude_groups
from initlab.core.text import format_count, format_truncated_list
from initlab.data.columns import parse_columns
from initlab.data.numbers import fold_category, fold_text, parse_number
from initlab.data.raw_table import RawTable
from initlab.storage.cell_results import CellResults

MAX_ROWS = 2_000_000
MIN_SHARED_RUN_FRACTION = 0.75  # Of each arm's runs, for the arms of a table to be paired.
TRUE_TEXTS = ("true", "1", "1.0", "1e+0", "yes", "y", "t", "wahr")

RowsByRun = dict[str, list[int]]


@dataclass(frozen=True)
class ParsedResults:
    cells: list[CellResults]
    metric_name: str
    notes: list[str]
    comparison_key: str = "init"


def parse_results(table: RawTable, config: AnalysisConfig) -> ParsedResults:
    require(0 < len(table) <= MAX_ROWS, f"{table.name} must have between 1 and {MAX_ROWS:,} rows")
    texts, evidence_texts = _read_texts(table)
    numeric_columns = [name for name in texts if is_mostly_numeric(texts[name])]
    score_columns = [name for name in numeric_columns if may_hold_scores(name)]

    # In networks.csv, `compare` names a setting. In other files, it names the column of arms.
    comparison_key = config.compare or "init"
    if is_networks_csv(table):
        config = replace(config, compare="init")
    elif comparison_key not in AXES:
        comparison_key = "init"
    arm_column = find_arm_column(table, texts, numeric_columns, config)
    if arm_column is None:
        config = replace(config, compare="init", metric=config.metric or "score")
        return parse_results(_convert_wide_table(table, texts, score_columns, config), config)
    require(all(texts[arm_column]), f"some rows of {table.name} have no {arm_column}")

    if not config.metric and any("paired" in text for text in evidence_texts.get("test_facts", [])):
        loss_names = [
            m.name for m in (TEST_LOSS, VALIDATION_LOSS) if table.find_column(m.name) in texts
        ]
        config = replace(config, metric=next(iter(loss_names), None))
    candidates = [name for name in score_columns if name != arm_column]
    score_column = find_score_column(table, candidates, texts, config)
    require(score_column in texts, f"the column {score_column!r} of {table.name} is empty")
    metric_columns = dict.fromkeys([score_column, *filter(None, map(table.find_column, METRICS))])
    axis_columns = {axis: table.find_column(axis) for axis in AXES}
    axis_columns = {axis: name for axis, name in axis_columns.items() if name != arm_column}
    axis_columns[config.compare if config.compare in AXES else "init"] = arm_column
    other_names = [name for name in texts if name not in {*axis_columns.values(), *metric_columns}]
    run_columns = results_runs.find_run_columns(table, texts, other_names, config)

    notes = list(table.notes)
    is_kept = results_runs.select_finished_rows(texts, run_columns.run, score_column, notes)
    if not is_kept.all():
        columns = {name: cells.filter(pa.array(is_kept)) for name, cells in table.columns.items()}
        table = replace(table, columns=columns)
        texts = {name: table.get_texts(name) for name in texts}
        evidence_texts = _read_texts(table)[1]
    setting_texts = {
        axis: _unify_spellings(texts.get(axis_columns.get(axis) or "", [""] * len(table)))
        for axis in AXES
    }
    ids = _normalize_values(texts[run_columns.run]) if run_columns.run else None
    setting_names = [n for n in other_names if n not in (run_columns.run, *run_columns.row_keys)]
    setting_texts |= _find_settings(
        table, texts, setting_names, setting_texts, run_columns, ids, config, notes
    )

    scores = {get_metric_name(name): _parse_numbers(table, name, config) for name in metric_columns}
    metric_name = get_metric_name(score_column)
    diverged = ~np.isfinite(scores[metric_name])
    if (flag_column := table.find_column("diverged")) in texts:
        diverged |= [text.casefold() in TRUE_TEXTS for text in texts[flag_column]]
    rows_by_cell = _group_rows(
        table, texts, setting_texts, ids, run_columns, scores[metric_name], score_column, config
    )
    if run_columns.row_keys and sum(map(len, rows_by_cell.values())) < len(table):
        notes.append(results_runs.describe_reduction(run_columns))

    run_indices = _number_runs(rows_by_cell) if ids else None
    cells = [
        _build_cell(
            dict(zip(setting_texts, values, strict=True)),
            runs,
            run_indices,
            scores,
            diverged,
            evidence_texts,
        )
        for values, runs in rows_by_cell.items()
    ]
    if blank_count := sum(int(np.isnan(cell.scores[metric_name]).sum()) for cell in cells):
        networks = format_count(blank_count, "network")
        notes.append(f"{score_column} is blank or NaN for {networks}: counted as diverged.")
    cells = _pair_cells(cells, run_columns.run, comparison_key, config, notes)
    return ParsedResults(cells, metric_name, notes, comparison_key)


def _read_texts(table: RawTable) -> tuple[Texts, Texts]:
    """Return the columns that are not empty: the ordinary ones, and initlab's own evidence."""
    evidence_columns = EVIDENCE_COLUMNS
    if is_networks_csv(table) or "test_facts" in map(slugify, table.columns):
        evidence_columns += TRIAL_COLUMNS
    texts, evidence_texts = {}, {}
    for name in table.columns:
        if not any(column_texts := table.get_texts(name)):
            continue
        if slugify(name) in evidence_columns:
            evidence_texts[slugify(name)] = column_texts
        else:
            texts[name] = column_texts
    return texts, evidence_texts


def _convert_wide_table(
    table: RawTable, texts: Texts, arms: list[str], config: AnalysisConfig
) -> RawTable:
    """Return one row for each cell of `arms` that is not blank, with the other columns."""
    metric_names = {slugify(arm) for arm in arms if is_metric_name(arm)}
    integer_count = sum(all(cell.isdecimal() for cell in texts[arm]) for arm in arms)
    # Columns such as he_loss and xavier_loss are arms, but loss and accuracy are not.
    shared_words = set.intersection(*(set(name.split("_")) for name in metric_names or {"loss"}))
    has_one_metric = len(metric_names) in (0, len(arms)) and any(map(is_metric_name, shared_words))
    require(
        len(arms) > 1 and has_one_metric and integer_count in (0, len(arms)),
        f"{table.name} needs a column of arms and one of scores, or only a column for each arm. "
        f"It has: {format_truncated_list(table.columns)}. If one of those names the arms, add "
        "compare=COLUMN.",
    )
    cell_texts = np.array([texts[arm] for arm in arms])
    arm_indices, rows = np.nonzero(cell_texts != "")
    scores = np.array([_parse_numbers(table, arm, config) for arm in arms])[arm_indices, rows]
    columns = {"init": pa.array(np.array(arms)[arm_indices]), str(config.metric): pa.array(scores)}
    for name in (name for name in texts if name not in arms):
        is_dataset = slugify(name) in ("dataset", "task", "benchmark") or (
            slugify(name).startswith("unnamed") and not is_mostly_numeric(texts[name])
        )
        columns["dataset" if is_dataset else name] = pa.array(np.array(texts[name])[rows])
    notes = [
        *table.notes,
        f"Each of these columns is read as an arm: {format_truncated_list(arms)}.",
    ]
    if blank_count := cell_texts.size - len(rows):
        cells = format_count(blank_count, "empty cell")
        notes.append(f"Left out: {cells}. For a run that diverged, write inf.")
    return RawTable(table.name, columns, notes=notes)


def _parse_numbers(table: RawTable, name: str, config: AnalysisConfig) -> np.ndarray:
    return parse_columns(table, [name], decimal=config.decimal, is_score=True)[0].values


def _find_settings(
    table: RawTable,
    texts: Texts,
    names: list[str],
    axis_texts: Texts,
    run_columns: RunColumns,
    ids: list[str] | None,
    config: AnalysisConfig,
    notes: list[str],
) -> Texts:
    """Return the values of each setting, by its key."""
    arms = list(zip(*axis_texts.values(), strict=True))
    candidates = {name: _normalize_values(texts[name]) for name in names}
    if ids and run_columns.row_keys:
        runs = list(zip(arms, ids, strict=True))
        row_keys = list(zip(runs, *(texts[name] for name in run_columns.row_keys), strict=True))
        if len(set(row_keys)) == len(runs) and config.by is None:
            # What changes during a run, such as a scheduled learning rate, is not a setting.
            candidates = {
                name: values
                for name, values in candidates.items()
                if len(set(zip(runs, values, strict=True))) == len(set(runs))
            }
        ids = list(map(str, row_keys))

    settings = {}
    for name in find_setting_columns(table, candidates, arms, ids, config, notes):
        key, values = fold_text(name), candidates[name]
        arms_with_value = {
            arm for arm, value in zip(axis_texts["init"], values, strict=True) if value
        }
        # A column that is empty for a whole arm is a parameter of the other arms.
        if arms_with_value < set(axis_texts["init"]) and not is_networks_csv(table):
            key = f"init.{key.removeprefix('init.')}"
        settings[key] = values
    return settings


def _group_rows(
    table: RawTable,
    texts: Texts,
    setting_texts: Texts,
    ids: list[str] | None,
    run_columns: RunColumns,
    scores: np.ndarray,
    score_column: str,
    config: AnalysisConfig,
) -> dict[tuple[str, ...], RowsByRun]:
    """Return, for each cell and run, the rows whose mean is its score, without repeats."""
    is_logged = np.array(texts[score_column]) != ""
    step_values = [
        np.nan_to_num(_parse_numbers(table, n, config), nan=-1) for n in run_columns.steps
    ]
    steps = list(zip(*step_values, strict=True)) or [()] * len(table)
    repetition_texts = [texts[name] for name in run_columns.repetitions]
    repetitions = list(zip(*repetition_texts, strict=True)) or [()] * len(table)
    rows_by_cell: dict[tuple[str, ...], RowsByRun] = defaultdict(lambda: defaultdict(list))
    for row, values in enumerate(zip(*setting_texts.values(), strict=True)):
        rows_by_cell[values][(ids and ids[row]) or f"row {row}"].append(row)

    for runs in rows_by_cell.values():
        for run, rows in runs.items():
            first_rows: dict[tuple[str, ...], int] = {}
            for row in results_runs.select_last_rows(rows, is_logged, steps):
                first_row = first_rows.setdefault(repetitions[row], row)
                if first_row != row and not np.array_equal(scores[first_row], scores[row], True):
                    raise InputError(
                        f"data rows {first_row + 1} and {row + 1} of {table.name} give the same "
                        f"{run_columns.run} of one cell two different scores. Name the column that "
                        "distinguishes them with by=, or the run's column with run_column=."
                    )
            runs[run] = [first_rows[key] for key in sorted(first_rows)]
    return rows_by_cell


def _number_runs(rows_by_cell: dict[tuple[str, ...], RowsByRun]) -> dict[str, int]:
    """Return an index for each run ID, which is the same in all cells."""
    ids = {run for runs in rows_by_cell.values() for run in runs}
    if all(run.isdecimal() and len(run) < 19 for run in ids):
        return {run: int(run) for run in ids}
    return {run: index for index, run in enumerate(sorted(ids, key=lambda x: (get_sort_key(x), x)))}


def _build_cell(
    setting_texts: dict[str, str],
    runs: RowsByRun,
    run_indices: dict[str, int] | None,
    scores: dict[str, np.ndarray],
    diverged: np.ndarray,
    evidence_texts: Texts,
) -> CellResults:
    settings = {}
    for key, text in setting_texts.items():
        if key in AXES or text:
            settings[key] = text if key in AXES else json.loads(text)
    rows = np.concatenate(list(runs.values()))
    counts = np.array([len(run_rows) for run_rows in runs.values()])
    starts = counts.cumsum() - counts
    means = {
        name: np.add.reduceat(values[rows], starts) / counts for name, values in scores.items()
    }

    # Sort by ID or by score, so that nothing depends on the order of the rows.
    order, indices = next(iter(means.values())).argsort(), np.arange(len(runs))
    if run_indices:
        indices = np.array([run_indices[run] for run in runs])
        order, indices = indices.argsort(), np.sort(indices)
    means = {name: values[order] for name, values in means.items()}
    cell = CellResults(
        settings, indices, means, np.logical_or.reduceat(diverged[rows], starts)[order]
    )
    first_rows = rows[starts][order]
    evidence = {
        name: [column[row] for row in first_rows] for name, column in evidence_texts.items()
    }
    return restore_evidence(cell, evidence)


def _pair_cells(
    cells: list[CellResults],
    run_column: str | None,
    comparison_key: str,
    config: AnalysisConfig,
    notes: list[str],
) -> list[CellResults]:
    """Mark the cells of each table as paired if they share their seeds, folds or splits."""
    require(run_column or not config.paired, "paired=true needs run_column=COLUMN")
    if config.paired is False:
        return [replace(cell, is_paired=False) for cell in cells]
    if not config.paired and not results_runs.PAIRING_PATTERN.fullmatch(slugify(run_column or "")):
        return cells
    tables = defaultdict(list)
    for cell in cells:
        tables[compute_digest(exclude_groups(cell.settings, comparison_key))].append(cell)
    paired_cells = set()
    for table_cells in tables.values():
        shared_ids = set.intersection(*(set(cell.network_indices.tolist()) for cell in table_cells))
        min_count = 2 if config.paired else MIN_SHARED_RUN_FRACTION * max(map(len, table_cells))
        if len(table_cells) > 1 and len(shared_ids) >= max(2, min_count):
            paired_cells.update(table_cells)
    if paired_cells:
        notes.append(f"Runs with the same {run_column} are paired. paired=false turns that off.")
    return [replace(cell, is_paired=True) if cell in paired_cells else cell for cell in cells]


def _unify_spellings(cells: list[str]) -> list[str]:
    """Map names that differ only in case to one spelling."""
    spellings = {name: name for name in (*paper.DATASETS, *paper.ACTIVATIONS, *paper.INITIALIZERS)}
    spelling_by_cell = {
        cell: spellings.setdefault(fold_category(cell), _remove_formula_escape(cell))
        for cell in sorted(set(cells))
    }
    return [spelling_by_cell[cell] for cell in cells]


def _normalize_values(cells: list[str]) -> list[str]:
    """Return each value as JSON, with one spelling for equal numbers, such as 0.01 and 1e-2."""

    def parse_value(cell: str) -> Any:
        with suppress(ValueError):
            return json.loads(cell.lower() if cell.isalpha() else cell)
        number = parse_number(fold_text(cell), "point") or parse_number(fold_text(cell), "comma")
        return number.value if number and not number.unit else cell

    names, first_spellings = _unify_spellings(cells), dict[Any, str]()
    json_by_name = {"": ""}
    for name in sorted(set(names) - {""}, key=lambda name: (len(name), name)):
        text = json.dumps(parsed := parse_value(name))
        json_by_name[name] = first_spellings.setdefault(
            parsed if isinstance(parsed, int | float) else text, text
        )
    return [json_by_name[name] for name in names]


def _remove_formula_escape(cell: str) -> str:
    """Remove the apostrophe that `write_csv` adds to text that resembles a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell
