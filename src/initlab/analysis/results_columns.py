"""Decide what each column of a results file holds: arms, scores or a setting."""

import re
from collections import Counter

from initlab.analysis.evidence import NETWORKS_HEADER
from initlab.core.config import AnalysisConfig
from initlab.core.errors import InputError, require
from initlab.core.metrics import DEFAULT_METRIC, METRICS
from initlab.core.text import format_truncated_list
from initlab.data.numbers import MISSING_NUMBER_TEXTS, fold_text, is_number
from initlab.data.raw_table import RawTable

# These patterns classify a column by the result of `slugify` for its name.
ARM_COLUMN_PATTERN = re.compile(
    r"(.*_)?(init|initiali[sz](er|ation)|method|arm|algorithm|scheme)(_name)?"
)
ID_COLUMN_PATTERN = re.compile(
    r"(.*_)?(network|seed|run|trial|rep|repeat|replicate|fold|id|index)|unnamed_\d+"
)
METADATA_COLUMN_PATTERN = re.compile(
    r"name|state|status|notes?|comments?|user|tags|created.*|updated.*|sweep|group|job_type|commit"
    r"|description|wandb.*|diverged|step|epoch|iter(ation)?|episode|(.*_)?(host(name)?|node|machine|gpu|device|date"
    r"|(run|wall)?_?time(stamp)?|seconds|secs?|minutes|duration|elapsed)(_s|_ms|_sec)?"
)
SETTING_COLUMN_PATTERN = re.compile(
    r"(dataset|activation|init|model|optimi[sz]er|trainer|loss)\..*|seed|dataset|activation|model"
    r"|optimi[sz]er|lr|learning_rate|batch_size|width|depth|hidden.*|dropout|momentum|weight_decay"
    r"|epochs|gain|trials"
)
NON_FINITE_TEXTS = (*MISSING_NUMBER_TEXTS, "inf", "+inf", "-inf", "infinity", "-infinity")
SCORE_COLUMN_PATTERN = re.compile(
    r"(?<![a-z])(acc|accuracy|top-?[15]|auc|auroc|f1|r2|precision|recall|reward|return|bleu|m?iou|map)"
    r"(?![a-z])|loss|err|mse|mae|nll|brier|perplexity|entropy|cost"
)


def is_metric_name(name: str) -> bool:
    return bool(SCORE_COLUMN_PATTERN.search(name.casefold()))


def is_networks_csv(table: RawTable) -> bool:
    return tuple(map(fold_text, table.columns))[: len(NETWORKS_HEADER)] == NETWORKS_HEADER


def may_hold_scores(name: str) -> bool:
    slug = slugify(name)
    is_metadata = ID_COLUMN_PATTERN.fullmatch(slug) or METADATA_COLUMN_PATTERN.fullmatch(slug)
    return not is_metadata and not _is_setting(name)


def slugify(name: str) -> str:
    return re.sub(r"[\W_]+", "_", fold_text(name)).strip("_")


def _is_setting(name: str) -> bool:
    return bool(
        SETTING_COLUMN_PATTERN.fullmatch(slugify(name))
        or SETTING_COLUMN_PATTERN.fullmatch(fold_text(name))
    )


def get_metric_name(column: str) -> str:
    return slugify(column) if slugify(column) in METRICS else column


def is_mostly_numeric(cells: list[str]) -> bool:
    filled_cells = [cell for cell in cells[:1_000] if cell.casefold() not in NON_FINITE_TEXTS]
    return not filled_cells or 2 * sum(map(is_number, filled_cells)) > len(filled_cells)


def find_arm_column(
    table: RawTable, texts: dict[str, list[str]], numeric_columns: list[str], config: AnalysisConfig
) -> str | None:
    """Return the column of arm names, or None if each arm has a separate column."""
    if config.compare and (config.compare != "init" or table.find_column("init")):
        return table.get_column(config.compare, "compare")
    by_columns = [table.find_column(name) for name in convert_to_list(config.by)]
    text_columns = [
        name for name in texts if name not in numeric_columns and name not in by_columns
    ]
    repeating_columns = [name for name in text_columns if 1 < len(set(texts[name])) < len(table)]
    candidates = (
        [name for name in texts if name == table.find_column("init")]
        or [name for name in text_columns if ARM_COLUMN_PATTERN.fullmatch(slugify(name))]
        or [
            name
            for name in repeating_columns
            if not METADATA_COLUMN_PATTERN.fullmatch(slugify(name)) and not _is_setting(name)
        ]
        or [
            name
            for name in repeating_columns
            if not METADATA_COLUMN_PATTERN.fullmatch(slugify(name))
        ]
        or [name for name in repeating_columns if slugify(name) in ("name", "group")]
    )
    require(
        len(candidates) <= 1,
        f"{table.name} could name its arms in any of {format_truncated_list(candidates)}. Choose "
        "with compare=COLUMN.",
    )
    return next(iter(candidates), None)


def find_score_column(
    table: RawTable, candidates: list[str], texts: dict[str, list[str]], config: AnalysisConfig
) -> str:
    if requested_column := config.metric or table.find_column(DEFAULT_METRIC.name):
        return table.get_column(requested_column, "metric")
    varying_columns = [name for name in candidates if len(set(texts[name])) > 1] or candidates
    scores = [name for name in varying_columns if is_metric_name(name)] or varying_columns
    require(
        len(scores) == 1,
        f"which column of {table.name} holds the scores? Choose among "
        f"{format_truncated_list(scores or table.columns)} with metric=COLUMN.",
    )
    return scores[0]


def convert_to_list(by: list[str] | str | None) -> list[str]:
    return [by] if isinstance(by, str) else by or []


def find_setting_columns(
    table: RawTable,
    other_columns: dict[str, list[str]],
    arms: list[tuple[str, ...]],
    ids: list[str] | None,
    config: AnalysisConfig,
    notes: list[str],
) -> list[str]:
    """Return those of `other_columns` that are settings. Each of their values gets a table."""
    varying_columns = [name for name in other_columns if len(set(other_columns[name])) > 1]
    if config.by is not None:
        selected_columns = [table.get_column(name, "by") for name in convert_to_list(config.by)]
        if pooled_columns := [
            name for name in varying_columns if name not in selected_columns and _is_setting(name)
        ]:
            notes.append(
                f"As by= asks, the rows are pooled over {format_truncated_list(pooled_columns)}."
            )
        return [name for name in selected_columns if name in other_columns]
    if is_networks_csv(table):
        return [name for name in varying_columns if _is_setting(name) or slugify(name) == "loss"]
    selected_columns = []
    for name in varying_columns:
        slug = slugify(name)
        sizes = Counter(zip(arms, other_columns[name], strict=True))
        if METADATA_COLUMN_PATTERN.fullmatch(slug) or is_metric_name(slug):
            continue
        # A second ID column is a setting if `ids` repeat without it.
        if ID_COLUMN_PATTERN.fullmatch(slug):
            has_repeated_ids = ids and len(set(zip(arms, ids, strict=True))) < len(arms)
            selected_columns += [name] if has_repeated_ids and len(sizes) < len(arms) else []
        elif len({(arm[2], value) for arm, value in sizes}) == len({arm[2] for arm in arms}):
            notes.append(f"Each arm has a {name} of its own, so that does not split the tables.")
        elif len(sizes) > len(arms) / 2 and not _is_setting(name):
            notes.append(f"The column {name!r} differs by network and is not used.")
        elif (_is_setting(name) or len(set(sizes.values())) == 1) and len(sizes) <= len(arms) / 2:
            selected_columns.append(name)
        else:
            raise InputError(
                f"is the column {name!r} of {table.name} a setting? List the columns that split "
                f"the file into tables, as by=[{name}], or pool the rows with by=[]."
            )
    return selected_columns
