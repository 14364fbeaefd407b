"""Reduce the rows of a results file to one for each independent, finished run."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from initlab.analysis.results_columns import NON_FINITE_TEXTS, convert_to_list, slugify
from initlab.core.config import AnalysisConfig
from initlab.core.errors import InputError, require
from initlab.core.text import format_count, format_truncated_list
from initlab.data.raw_table import RawTable

# By the result of `slugify`, in order of priority.
RUN_NAMES = ("network", "seed", "run", "run_id", "run_name", "name", "trial", "fold")
RUN_PATTERN = re.compile(r"(.*_)?(network|seed|run|trial|rep|repeat|replicate|fold)(_(id|no))?")
ROW_ID_PATTERN = re.compile(r"(.*_)?(id|index)|unnamed_\d+")
STEP_PATTERN = re.compile(r"(.*_)?(global_step|timesteps?)|step|epoch|iter|iteration|update|round")
REPETITION_PATTERN = re.compile(r"(episode|fold|example|sample|batch)(_(id|index|idx|no))?")
PAIRING_PATTERN = re.compile(r"(.*_)?(seed|fold|split)(_(id|no))?")
SUMMARY_PATTERN = re.compile(r"mean|average|avg|median|total|sum|std|stdev|sd|sem?|var|min|max")
FINISHED_STATES = ("finished", "complete", "completed", "done", "success", "succeeded", "ok")
FAILED_STATES = ("failed", "fail", "crashed", "error", "diverged")
UNFINISHED_STATES = (
    *("running", "pending", "waiting", "queued", "scheduled", "killed", "pruned", "stopped"),
    *("cancelled", "canceled", "preempted", "interrupted", "timeout"),
)

Texts = dict[str, list[str]]  # The cells of each column.


@dataclass(frozen=True)
class RunColumns:
    run: str | None  # Identifies a run within a cell.
    steps: list[str]  # Order the rows of a run, of which the last counts.
    repetitions: list[str]  # Distinguish rows of a run that are averaged.

    @property
    def row_keys(self) -> list[str]:
        return [*self.steps, *self.repetitions]


def find_run_columns(
    table: RawTable, texts: Texts, candidates: Sequence[str], config: AnalysisConfig
) -> RunColumns:
    """`candidates` are the columns that hold neither arms nor scores."""
    by_columns = [table.find_column(name) for name in convert_to_list(config.by)]
    candidates = [name for name in candidates if name not in by_columns]
    varying_columns = [name for name in candidates if len(set(texts[name])) > 1]
    steps = [name for name in varying_columns if STEP_PATTERN.fullmatch(slugify(name))]
    if config.run_column is False:
        return RunColumns(None, [], [])
    if isinstance(config.run_column, str):
        run_column: str | None = table.get_column(config.run_column, "run_column")
    else:
        run_column = min(
            _list_run_candidates(texts, candidates, steps), key=_get_priority, default=None
        )
    repetitions = [
        name
        for name in varying_columns
        if name != run_column and REPETITION_PATTERN.fullmatch(slugify(name))
    ]
    if run_column is None and (row_keys := steps + repetitions):
        raise InputError(
            f"{table.name} has the column {row_keys[0]!r}, but none that identifies a run, so its "
            "rows may not be independent. Name that column with run_column=COLUMN (the column of "
            "arms, if each has one run), or add run_column=false if each row is a separate run."
        )
    return RunColumns(run_column, [name for name in steps if name != run_column], repetitions)


def select_finished_rows(
    texts: Texts, run_column: str | None, score_column: str, notes: list[str]
) -> np.ndarray:
    """Return a mask. A failed run without a score is kept, because it counts as diverged."""
    is_kept = np.ones(len(texts[score_column]), bool)
    if run_column:
        is_kept &= [not SUMMARY_PATTERN.fullmatch(slugify(text)) for text in texts[run_column]]
        if not is_kept.all():
            notes.append(f"Left out: {format_count(int((~is_kept).sum()), 'row')} of statistics.")
    for name in (name for name in texts if slugify(name) in ("state", "status")):
        states = [text.casefold() for text in texts[name]]
        has_finished_state = any(state in FINISHED_STATES for state in set(states))
        counts: Counter[str] = Counter()
        for row, (state, score) in enumerate(zip(states, texts[score_column], strict=True)):
            has_diverged = state in FAILED_STATES and score.casefold() in NON_FINITE_TEXTS
            is_unfinished = state in (*UNFINISHED_STATES, *FAILED_STATES)
            is_unknown = has_finished_state and state and state not in FINISHED_STATES
            if is_kept[row] and not has_diverged and (is_unfinished or is_unknown):
                is_kept[row] = False
                counts[state] += 1
        if counts:
            items = format_truncated_list(f"{counts[state]:,} {state}" for state in sorted(counts))
            notes.append(f"Left out, because they did not finish: {items}.")
    require(is_kept.any(), "no run has finished")
    return is_kept


def select_last_rows(
    rows: list[int], is_logged: np.ndarray, steps: Sequence[tuple[float, ...]]
) -> list[int]:
    """Return those of a run's `rows` that are at the last step with a score."""
    if steps[0]:
        rows = [row for row in rows if is_logged[row]] or rows
    last_step = max(steps[row] for row in rows)
    return [row for row in rows if steps[row] == last_step]


def describe_reduction(columns: RunColumns) -> str:
    parts = [f"its last logged value, by {' and '.join(columns.steps)}"] if columns.steps else []
    parts += [f"its mean over each {name}" for name in columns.repetitions]
    return f"Each {columns.run} counts as one run, with {', and '.join(parts)}."


def _list_run_candidates(texts: Texts, candidates: Sequence[str], steps: list[str]) -> list[str]:
    names = []
    for name in candidates:
        slug = slugify(name)
        is_repeated = len(set(texts[name])) < len(texts[name])
        # In a log with steps, a unique ID numbers the rows, but a name identifies a run.
        is_run_name = RUN_PATTERN.fullmatch(slug) or (steps and slug in RUN_NAMES)
        is_run_id = ROW_ID_PATTERN.fullmatch(slug) and (is_repeated or not steps)
        is_split_number = slug == "split" and all(map(str.isdecimal, texts[name]))
        if is_run_name or is_run_id or is_split_number:
            names.append(name)
    return names


def _get_priority(name: str) -> int:
    slug = slugify(name)
    if slug in RUN_NAMES:
        return RUN_NAMES.index(slug)
    return RUN_NAMES.index("seed") if "seed" in slug else len(RUN_NAMES) + ("fold" not in slug)
