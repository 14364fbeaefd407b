"""The answer from the trials that an interrupted sweep has finished."""

from initlab.core.config import AnalysisConfig
from initlab.core.errors import InputError
from initlab.report.analysis import Analysis
from initlab.report.sources import build_study_source
from initlab.report.terminal import format_analysis
from initlab.storage.cell_results import CellResults
from initlab.storage.study import Study


def format_partial_answer(study: Study, cells: list[CellResults], config: AnalysisConfig) -> str:
    """Return "" unless the user's training code, which can take minutes, has finished a trial."""
    if not any("backend" in cell.settings for cell in cells):
        return ""
    try:
        analysis = Analysis(build_study_source(study, cells, [], config), config, command="")
    except InputError:  # The baseline may have no trial yet.
        return ""
    return f"\nThe verdict so far:\n{format_analysis(analysis)}"
