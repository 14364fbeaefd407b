"""The object that `initlab.compare` and `initlab.analyze` return."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from initlab.core.checks import require_choice
from initlab.core.errors import require
from initlab.core.labels import get_cell_labels
from initlab.core.settings import compute_digest
from initlab.core.text import format_truncated_list
from initlab.init.formulas import get_target_name
from initlab.report.analysis import Analysis
from initlab.report.csv_files import write_csv
from initlab.report.output_directory import read_source_id, replace_report_files
from initlab.report.sources import select_cells
from initlab.report.terminal import format_analysis
from initlab.storage.cell_results import CellResults
from initlab.tracking.tracker import Tracker, UploadStatus

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import nn

ModelLoader = Callable[..., "nn.Module"]


class Result:
    """Print it for the verdict. `networks`, `summary` and `comparisons` are DataFrames."""

    def __init__(self, analysis: Analysis, model_loader: ModelLoader | None = None) -> None:
        self.analysis = analysis
        self.model_loader = model_loader
        self.figure_paths: list[Path] = []  # Set by `report`.

    @property
    def networks(self) -> "DataFrame":
        return self._build_frame("networks")

    @property
    def summary(self) -> "DataFrame":
        return self._build_frame("summary")

    @property
    def comparisons(self) -> "DataFrame":
        return self._build_frame("comparisons")

    @property
    def across_datasets(self) -> "DataFrame":
        require(self.analysis.rankings, "no two arms were both run on two or more datasets")
        return self._build_frame("across_datasets")

    def __repr__(self) -> str:
        return format_analysis(self.analysis)

    def _repr_html_(self) -> str:
        from initlab.report.documents import render_notebook_view  # Imports Matplotlib.

        return render_notebook_view(self.analysis)

    def report(self, out: str | Path | None = None) -> Path:
        """Write the report, with its figures, CSV files and LaTeX tables.

        Args:
            out: The output directory. By default, `report/` in the study's directory.

        Returns:
            The path of report.html.
        """
        from initlab.report.documents import write_documents

        directory = self.get_output_directory(out)
        with replace_report_files(directory, self._compute_source_id()) as staging_directory:
            for name, table in self.analysis.csv_tables.items():
                write_csv(table, staging_directory / f"{name}.csv")
            figure_names = write_documents(self.analysis, staging_directory)
        self.figure_paths = [directory / name for name in figure_names]
        return directory / "report.html"

    def load_model(
        self,
        initializer: Any,
        trial: int = 0,
        trained: bool = True,
        select: Mapping[str, Any] | None = None,
        **parts: Any,
    ) -> "nn.Module":
        """Build one network of the study again from its seeds, with its input preprocessing.

        Args:
            initializer: Its name, as in `summary`. If the study was stored earlier and the
                initialiser is your own, pass the function, or `{name: function}`.
            trial: The trial's index, from 0.
            trained: Whether to repeat its training. Otherwise it has its initial weights.
            select: Settings that choose among several tables, as `{"model.width": 64}`.
            **parts: For a study that was stored earlier, the `data`, `model`, `train_fn` and
                `batch` that it cannot store, as in `extend_study`.

        Returns:
            A module that takes raw inputs, and returns logits or values in the target's units. If
            initlab split the data, its `test_indices` are the trial's test rows.

        Example:
            >>> import initlab
            >>> settings = {"networks": 2, "trainer.max_steps": 20}
            >>> model = initlab.compare("he", "mnist1d", settings=settings).load_model("he")
            >>> len(model.test_indices)
            1000
        """
        assert self.model_loader
        for name in parts:
            require_choice(
                "an argument of load_model", name, ["data", "model", "train_fn", "batch"]
            )
        name, function = initializer, None
        if isinstance(initializer, Mapping):
            ((name, function),) = initializer.items()
        elif callable(initializer):
            name, function = get_target_name(initializer), initializer
        cell = self._find_cell(name, dict(select or {}))
        require(
            trial in cell.network_indices,
            f"{name} has no trial {trial!r}; its trials are 0 to {cell.network_indices[-1]}",
        )
        return self.model_loader(cell, trial, trained, function, **parts)

    def get_output_directory(self, out: str | Path | None = None) -> Path:
        source = self.analysis.source
        out = out or self.analysis.config.out
        directory = Path(out).expanduser() if out else source.study.directory / "report"
        if source.file and not out:
            # Another results file or a study may have the same name.
            source_id = self._compute_source_id()
            has_other_report = read_source_id(directory) not in (None, source_id)
            if has_other_report or (source.study.directory / "cells").exists():
                unique_name = f"{source.study.name}_{source_id[:6]}"
                directory = source.study.directory.with_name(unique_name) / "report"
        csv_paths = [(directory / f"{name}.csv").resolve() for name in self.analysis.csv_tables]
        require(
            source.file not in csv_paths,
            f"the analysis would overwrite its source, {source.file}; choose another out=DIR",
        )
        return directory

    def publish_report(self) -> UploadStatus:
        """Log the figures of the last `report` call and the tables to the study's W&B group."""
        tables = {}
        for name in ("summary", "comparisons"):
            table = self.analysis.csv_tables[name]
            tables[name] = [table.header, *table.rows]
        with Tracker(self.analysis.source.study.directory, self.analysis.config.wandb) as tracker:
            tracker.log_report(self.figure_paths, tables)
            return tracker.close()

    def _find_cell(self, name: str, selection: dict[str, Any]) -> CellResults:
        cells_by_name: dict[str, dict[CellResults, None]] = {}
        for arm in (arm for table in self.analysis.tables for arm in table.arms):
            for key in (arm.name, arm.label, arm.cell.settings["init"]):
                cells_by_name.setdefault(key, {})[arm.cell] = None
        require_choice("initializer", name, cells_by_name)
        cells = select_cells(list(cells_by_name[name]), selection)
        labels = format_truncated_list(get_cell_labels([cell.settings for cell in cells]), 6)
        require(
            len(cells) == 1,
            f"{name} has {len(cells)} cells: {labels}. Choose one with select={{KEY: VALUE}}.",
        )
        return cells[0]

    def _compute_source_id(self) -> str:
        source = self.analysis.source
        return compute_digest(str(source.file or source.study.name))

    def _build_frame(self, name: str) -> "DataFrame":
        from pandas import DataFrame

        table = self.analysis.csv_tables[name]
        rows = [[np.nan if value is None else value for value in row] for row in table.rows]
        return DataFrame(rows, columns=table.header)
