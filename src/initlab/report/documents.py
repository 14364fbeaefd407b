"""Write the figures as PNG and PDF, the tables as Markdown and LaTeX, and report.html."""

import base64
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.trends import Trend, find_heatmaps, find_trends
from initlab.core import processes, resources
from initlab.report import (
    difference_figures,
    glyphs,
    rank_figures,
    score_figures,
    sweep_figures,
    tables,
    training_figures,
    weight_figures,
)
from initlab.report.analysis import Analysis
from initlab.report.layout import RC_PARAMS, assign_line_styles
from initlab.report.methods import build_methods_paragraph
from initlab.report.sweep_answers import describe_winner_change
from initlab.report.templating import create_template_environment
from initlab.storage.cell_results import CellResults

MAX_PANELS = 12  # For each figure. Further panels continue in boxplots_2.png and so on.
MAX_DIFFERENCE_PANELS = 6
DPI = 150
NOTEBOOK_DPI = 110
SCREEN_DPI = 125
MIN_SCREEN_DPI = 90  # On a narrow screen, a figure scrolls instead of shrinking further.
DOCUMENT_NAMES = (
    "report.html",
    "tables.md",
    "tables.tex",
    "results.md",
    "results.tex",
    "methods.md",
    "methods.tex",
)


@dataclass(frozen=True)
class FigurePage:
    figure_name: str
    file_stem: str
    plot_items: Callable[..., Figure]
    items: list[Any]  # Tables, trends or rankings.


def write_documents(analysis: Analysis, directory: Path) -> list[str]:
    """Return the names of the PNG files."""
    is_full_report = analysis.config.report
    trends = find_trends(analysis.grid_points) if is_full_report else {}
    pages = _list_pages(analysis, trends)
    markers = _assign_markers(analysis)
    _save_figures(analysis, pages, markers, directory)
    if is_full_report:
        images = defaultdict(list)
        for page in pages:
            png = (directory / f"{page.file_stem}.png").read_bytes()
            images[page.figure_name].append(_embed_image(png))
        context = _build_template_context(analysis, trends) | {
            "images": dict(images),
            "markers": markers,
        }
        environment = create_template_environment()
        for name in DOCUMENT_NAMES:
            text = environment.get_template(name).render(context)
            (directory / name).write_text(text, encoding="utf-8")
    return [f"{page.file_stem}.png" for page in pages]


def render_notebook_view(analysis: Analysis) -> str:
    png = io.BytesIO()
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings(action="ignore"):
        styles = assign_line_styles(analysis.tables)
        paired_tables = _select_paired_tables(analysis)[:MAX_DIFFERENCE_PANELS]
        if paired_tables:
            figure = difference_figures.plot_paired_differences(paired_tables, styles)
        else:
            figure = score_figures.plot_boxplots(analysis.tables[:MAX_PANELS], styles)
        glyphs.replace_missing_glyphs(figure, _assign_markers(analysis))
        figure.savefig(png, dpi=NOTEBOOK_DPI)
    template = create_template_environment().get_template("notebook.html")
    return template.render(analysis=analysis, image=base64.b64encode(png.getvalue()).decode())


def _select_paired_tables(analysis: Analysis) -> list[ComparisonTable]:
    return [table for table in analysis.answered_tables if table.is_paired and table.pairs]


def _assign_markers(analysis: Analysis) -> dict[str, str]:
    texts = [analysis.metric.label]
    for table in analysis.tables:
        texts += [table.title, *(arm.label for arm in table.arms)]
    return glyphs.assign_markers(texts)


def _embed_image(png: bytes) -> dict[str, Any]:
    inches = int.from_bytes(png[16:20]) / DPI  # The width in the PNG header.
    widths = {"width": round(inches * SCREEN_DPI), "min_width": round(inches * MIN_SCREEN_DPI)}
    return widths | {"png": base64.b64encode(png).decode()}


def _save_figures(
    analysis: Analysis, pages: list[FigurePage], markers: dict[str, str], directory: Path
) -> None:
    styles = assign_line_styles(analysis.tables)

    def save_page(page_index: int, _: object = None) -> None:
        page = pages[page_index]
        # Matplotlib warns about a missing glyph, or an axis without values.
        with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings(action="ignore"):
            figure = page.plot_items(page.items, styles)
            if markers:
                glyphs.replace_missing_glyphs(figure, markers)
            png_path = directory / f"{page.file_stem}.png"
            figure.savefig(png_path, dpi=DPI, pil_kwargs={"compress_level": 3})
            if analysis.config.report:
                figure.savefig(directory / f"{page.file_stem}.pdf", metadata={"CreationDate": None})

    worker_count = min(resources.get_worker_count(), len(pages))
    if worker_count == 1 or not processes.can_fork():
        for page_index in range(len(pages)):
            save_page(page_index)
        return
    with closing(processes.ProcessPool(save_page, worker_count, uses_fork=True)) as pool:
        pool.map_tasks(list(range(len(pages))))


def _list_pages(analysis: Analysis, trends: dict[str, list[Trend]]) -> list[FigurePage]:
    pages = _paginate_figure("boxplots", score_figures.plot_boxplots, analysis.tables)
    for key, key_trends in trends.items():
        pages += _paginate_figure(f"trend {key}", sweep_figures.plot_trends, key_trends)
    if not analysis.config.report:
        return pages

    paired_tables = _select_paired_tables(analysis)
    plot_differences = difference_figures.plot_paired_differences
    pages += _paginate_figure("differences", plot_differences, paired_tables, MAX_DIFFERENCE_PANELS)
    pages += _paginate_figure("ranks", rank_figures.plot_critical_differences, analysis.rankings, 1)
    heatmaps, transfers = find_heatmaps(analysis.grid_points), analysis.transfers
    pages += _paginate_figure("heatmaps", sweep_figures.plot_heatmaps, heatmaps)
    pages += _paginate_figure("transfer", sweep_figures.plot_transfer_curves, transfers)
    pages += _paginate_figure("optimal_rates", sweep_figures.plot_optimal_rates, transfers)

    def select_tables(predicate: Callable[[CellResults], object]) -> list[ComparisonTable]:
        return [t for t in analysis.tables if any(predicate(arm.cell) for arm in t.arms)]

    lr_tables = select_tables(lambda cell: cell.get_tuned_value("lr"))
    gain_tables = select_tables(lambda cell: cell.get_tuned_value("gain"))
    curve_tables = select_tables(lambda cell: cell.training and cell.training.train_curve.steps)
    validated_tables = select_tables(lambda cell: cell.training and cell.training.validation_curve)
    layer_tables = select_tables(lambda cell: cell.training and cell.training.layers)
    pages += _paginate_figure("rates", training_figures.plot_lr_searches, lr_tables)
    pages += _paginate_figure("gains", training_figures.plot_gain_searches, gain_tables)
    pages += _paginate_figure("curves", training_figures.plot_train_curves, curve_tables)
    pages += _paginate_figure(
        "validation", training_figures.plot_validation_curves, validated_tables
    )
    pages += _paginate_figure(
        "layers", training_figures.plot_layer_statistics, layer_tables, MAX_PANELS // 3
    )
    if layer_tables and analysis.source.comparison_key == "init":
        pages.append(
            FigurePage("densities", "densities", weight_figures.plot_weight_densities, layer_tables)
        )
        pages.append(
            FigurePage("scales", "scales", weight_figures.plot_weight_scales, layer_tables)
        )
    return pages


def _paginate_figure(
    name: str, plot_items: Callable[..., Figure], items: list[Any], page_size: int = MAX_PANELS
) -> list[FigurePage]:
    pages = []
    for page_number, start in enumerate(range(0, len(items), page_size), 1):
        file_stem = re.sub(r"\W", "_", name) + (f"_{page_number}" if page_number > 1 else "")
        pages.append(FigurePage(name, file_stem, plot_items, items[start : start + page_size]))
    return pages


def _build_template_context(analysis: Analysis, trends: dict[str, list[Trend]]) -> dict[str, Any]:
    config, comparison_tables = analysis.config, analysis.tables
    cells = [arm.cell for table in comparison_tables for arm in table.arms]
    summaries = [cell.training for cell in cells if cell.training]
    sections = {
        "results": tables.build_results_tables(comparison_tables),
        "rankings": [tables.build_ranking_table(table) for table in comparison_tables],
        "p_values": tables.build_p_value_tables(comparison_tables, config.alpha),
        "verdicts": [tables.build_verdicts_table(table) for table in comparison_tables],
        "claims": [tables.build_claims_table(comparison_tables, config.claims)],
        "medians": [tables.build_medians_table(comparison_tables)],
        "settings": [tables.build_settings_table(cells)] if summaries else [],
    }
    commands = [command for summary in summaries for command in summary.commands]
    version_lines = [
        ", ".join(f"{package} {version}" for package, version in versions.items())
        for summary in summaries
        for versions in summary.versions
    ]
    methods, references = build_methods_paragraph(comparison_tables, bool(analysis.rankings))
    return {
        "analysis": analysis,
        "config": config,
        "sections": {name: [t for t in section if t.rows] for name, section in sections.items()},
        "trends": {
            key: [(trend.title, describe_winner_change(trend)) for trend in key_trends]
            for key, key_trends in trends.items()
        },
        "methods": methods,
        "references": references,
        "commands": dict.fromkeys([*commands, analysis.command]),
        "versions": dict.fromkeys(version_lines),
    }
