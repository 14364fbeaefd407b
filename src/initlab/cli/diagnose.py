"""The command that diagnoses a model's initialisation, with the training command's keys."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from initlab.cli.main import compose_sweep, handle_command
from initlab.core.errors import InputError, require
from initlab.core.garbage_collection import pause_garbage_collection
from initlab.core.labels import get_cell_labels
from initlab.core.text import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_METADATA_KEYS = {".png": "Software", ".pdf": "Creator", ".svg": "Creator"}
CREATOR = "initlab-diagnose"


def run_diagnosis() -> None:
    with handle_command("train") as arguments:
        figure_overrides = [x for x in arguments.overrides if x.startswith("figure=")]
        arguments.overrides = [x for x in arguments.overrides if x not in figure_overrides]
        figure_path = Path(figure_overrides[-1].partition("=")[2]) if figure_overrides else None
        require(
            not figure_path or figure_path.suffix in FIGURE_METADATA_KEYS,
            f"figure must end in .png, .pdf or .svg; got {figure_path}",
        )
        _, configs = compose_sweep(arguments)
        with pause_garbage_collection():
            from initlab.backends.diagnosis import diagnose_cell
            from initlab.runner.planning import plan_cells

        planned = plan_cells(configs, {})
        for failed_cell in planned.failed_cells:
            raise InputError(failed_cell.failure.message)
        labels = get_cell_labels([cell.settings for cell in planned.cells])
        for number, (label, cell) in enumerate(zip(labels, planned.cells, strict=True), 1):
            diagnosis = diagnose_cell(cell)
            lines = [f"{label}:", *(f"  {text}" for text in diagnosis.describe_findings())]
            if diagnosis.findings and diagnosis.recommended_initializers:
                names = f"{cell.config.init.name},{diagnosis.recommended_initializers[0]}"
                lines.append(f"  To confirm it, train with the same keys and: -m init={names}")
            if figure_path:
                stem = f"{figure_path.stem}_{number}" if len(labels) > 1 else figure_path.stem
                _save_figure(diagnosis.plot_scales(), figure_path.with_stem(stem))
                lines.append(f"  Figure: {figure_path.with_stem(stem)}")
            print(escape_control_characters("\n".join(lines)), flush=True)


def _save_figure(figure: "Figure", path: Path) -> None:
    require(
        not path.exists() or CREATOR.encode() in path.read_bytes(),
        f"{path} was not written by this command, and would be overwritten. Choose another figure=",
    )
    content = io.BytesIO()
    metadata = {FIGURE_METADATA_KEYS[path.suffix]: CREATOR}
    figure.savefig(content, format=path.suffix[1:], dpi=150, metadata=metadata)
    path.write_bytes(content.getvalue())
