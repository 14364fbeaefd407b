"""The contents of an analysis, which the text, notebook and file renderers share."""

import re
from functools import cached_property

import numpy as np

from initlab.analysis.across_datasets import rank_across_datasets
from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.grid_points import GridPoint, list_grid_points
from initlab.analysis.grouping import build_tables
from initlab.analysis.transfer import Transfer, find_transfers
from initlab.core.config import AnalysisConfig
from initlab.core.errors import require
from initlab.core.metrics import STEPS_TO_THRESHOLD, resolve_metric
from initlab.core.settings import get_dataset_name
from initlab.core.text import format_count, format_truncated_list, join_words
from initlab.report import csv_files
from initlab.report.across_datasets import build_ranking_answer, build_rankings_table
from initlab.report.answer_table import shows_rmse
from initlab.report.answers import Answer, build_answer
from initlab.report.sources import Source
from initlab.report.sweep_answers import build_transfer_answers

MAX_SIMILAR_NOTES = 2
CAUTION_PREFIXES = ("weakness: ", "left out: ", "the latest rows", "the labels are not")
IDENTIFIER_PATTERN = r"(?:^dropped: |, )([^,]*) \(an ID"


class Analysis:
    def __init__(self, source: Source, config: AnalysisConfig, command: str) -> None:
        self.source = source
        self.config = config
        self.command = command
        is_known = any(source.metric_name in cell.scores for cell in source.cells)
        is_derived = source.metric_name == STEPS_TO_THRESHOLD.name  # `build_tables` checks it.
        for cell in [] if is_derived else source.cells:
            names = [name for name, scores in cell.scores.items() if not np.isnan(scores).all()]
            require(
                source.metric_name in names or (cell.diverged.all() and is_known),
                f"{get_dataset_name(cell.settings)} has no {source.metric_name}; "
                f"choose another metric: {', '.join(names)}",
            )
        self.metric = resolve_metric(source.metric_name, config.higher_is_better)
        self.tables = build_tables(
            source.cells, config, self.metric, source.comparison_key, config.names
        )
        self.rankings = rank_across_datasets(self.tables)

    @cached_property
    def answered_tables(self) -> list[ComparisonTable]:
        """A table with one run for each arm is answered only by its ranking across datasets."""
        ranked_tables = {table for ranking in self.rankings for table in ranking.tables}
        return [
            table
            for table in self.tables
            if table not in ranked_tables or any(len(arm.cell) > 1 for arm in table.arms)
        ]

    @cached_property
    def answers(self) -> list[Answer]:
        return [build_answer(table) for table in self.answered_tables]

    @cached_property
    def ranking_answers(self) -> list[Answer]:
        """The answers that span several tables."""
        answers = [build_ranking_answer(ranking) for ranking in self.rankings]
        return answers + build_transfer_answers(self.transfers)

    @cached_property
    def grid_points(self) -> list[GridPoint]:
        return list_grid_points(self.tables)

    @cached_property
    def transfers(self) -> list[Transfer]:
        return find_transfers(self.grid_points)

    @cached_property
    def csv_tables(self) -> dict[str, csv_files.CsvTable]:
        tables = {
            "networks": csv_files.build_networks_table(self.tables),
            "summary": csv_files.build_summary_table(self.tables),
            "comparisons": csv_files.build_comparisons_table(self.tables),
        }
        if self.rankings:
            tables["across_datasets"] = build_rankings_table(self.rankings)
        return tables

    @cached_property
    def notes(self) -> list[str]:
        """The source's notes, followed by notes on missing arms and unequal sample sizes."""
        arm_names = dict.fromkeys(arm.name for table in self.tables for arm in table.arms)
        notes = []
        if len(arm_names) > 1 and all(len(table.arms) == 1 for table in self.tables):
            keys = dict.fromkeys(key for table in self.tables for key in table.context.variant)
            if keys:
                notes.append(
                    f"No table has two values of {self.source.comparison_key}, because they "
                    f"also differ in {join_words(keys)}. Train them with equal values of that."
                )
        missing_notes, size_notes = [], []
        for table in self.tables:
            sizes = {arm.name: len(arm.cell) for arm in table.arms}
            if missing_names := [name for name in arm_names if name not in sizes]:
                missing_notes.append(
                    f"{table.title}: missing {format_truncated_list(missing_names, 12)}."
                )
            is_sequential = any(table.arms[0].cell.looks)
            if len(set(sizes.values())) > 1 and not is_sequential:
                counts = format_truncated_list(f"{name} {size:,}" for name, size in sizes.items())
                size_notes.append(f"{table.title}: unequal numbers of networks ({counts}).")
        for similar_notes in (missing_notes, size_notes):
            if len(similar_notes) > MAX_SIMILAR_NOTES:
                others = format_count(len(similar_notes) - 1, "other table")
                similar_notes[:] = [f"{similar_notes[0]} Likewise for {others}."]
        return [*self.source.notes, *notes, *missing_notes, *size_notes]

    @cached_property
    def training_notes(self) -> dict[str, list[str]]:
        """By dataset name: how the data was interpreted and which parameters were initialised."""
        notes: dict[str, dict[str, str]] = {}
        for cell in (arm.cell for table in self.tables for arm in table.arms):
            for note in cell.training.notes if cell.training else []:
                # Different splits give the same note with different counts. Keep the first.
                text_without_digits = "".join(c for c in note if not c.isdigit())
                dataset_notes = notes.setdefault(get_dataset_name(cell.settings), {})
                dataset_notes.setdefault(text_without_digits, note)
        return {name: list(dataset_notes.values()) for name, dataset_notes in notes.items()}

    @cached_property
    def introduction(self) -> str:
        networks = format_count(sum(map(len, self.source.cells)), "network")
        text = f"Study {self.source.study.name}: {networks}."
        if self.metric.definition and not all(map(shows_rmse, self.tables)):
            label = self.metric.label
            text += f" {label[0].upper()}{label[1:]} is the {self.metric.definition}."
        return text

    @cached_property
    def tuning_commands(self) -> list[str]:
        return list(dict.fromkeys(x.tuning_command for x in self.answers if x.tuning_command))

    @property
    def answer_notes(self) -> list[str]:
        """What limits the answers. The other notes on the data are only in the report."""
        notes = []
        if settings := dict.fromkeys(x.longer_setting for x in self.answers if x.longer_setting):
            notes.append(
                "The losses were still falling, so this is about early training. To train longer, "
                f"set {join_words(settings, 'or')}."
            )
        for name, lines in self.training_notes.items():
            prefix = f"In {name}, " * (len(self.training_notes) > 1)
            for line in lines:
                identifiers = re.findall(IDENTIFIER_PATTERN, line)
                if line.startswith("dropped: ") and identifiers:
                    notes.append(
                        f"{prefix}dropped as IDs: {format_truncated_list(identifiers, 5)}."
                    )
                elif line.startswith(CAUTION_PREFIXES) or "same weights from every seed" in line:
                    notes.append(f"{prefix}{line.removeprefix('weakness: ').rstrip('.')}.")
        return [note[0].upper() + note[1:] for note in notes] + self.notes
