"""Render an analysis as plain text."""

import textwrap

from tabulate import tabulate

from initlab.core.text import escape_control_characters
from initlab.report.analysis import Analysis
from initlab.report.answers import Answer
from initlab.report.tables import build_claims_table, build_p_value_tables, is_paper_table

LINE_WIDTH = 100
CLAIM_COLUMN_COUNT = 3  # The evidence column is too wide for a terminal.


def format_analysis(analysis: Analysis) -> str:
    lines = [_wrap_paragraph(analysis.introduction), ""]
    for answer in (*analysis.ranking_answers, *analysis.answers):
        lines += _format_answer(answer)
    lines += map(_wrap_paragraph, analysis.answer_notes)
    if analysis.tuning_commands:
        lines.append("A fixed learning rate favours some initialisers. To tune it:")
        lines += [textwrap.indent(command, "    ") for command in analysis.tuning_commands]

    paper_tables = [table for table in analysis.tables if is_paper_table(table)]
    for text_table in build_p_value_tables(paper_tables, analysis.config.alpha):
        text = tabulate(text_table.rows, text_table.header, disable_numparse=True)
        lines += ["", text_table.title, text]
    claims = build_claims_table(analysis.tables, analysis.config.claims)
    if claims.rows:
        rows = [row[:CLAIM_COLUMN_COUNT] for row in claims.rows]
        lines += ["", claims.title, tabulate(rows, claims.header, disable_numparse=True)]
    return escape_control_characters("\n".join(lines).rstrip() + "\n")


def _format_answer(answer: Answer) -> list[str]:
    setup = f"{answer.title}: {answer.conditions}" if answer.conditions else f"{answer.title}:"
    blocks = [_wrap_paragraph(setup), _wrap_paragraph(f"{answer.headline} {answer.details}")]
    if table := answer.table:
        alignments = ["left", *["right"] * (len(table.header) - 1)]
        rows = [list(map(escape_control_characters, row)) for row in table.rows]
        text = tabulate(rows, table.header, "plain", disable_numparse=True, colalign=alignments)
        blocks.append(f"{text}\n{table.title}".rstrip())
    if answer.code:
        blocks.append(textwrap.indent(answer.code, "    "))
    return [f"{block}\n" for block in blocks]


def _wrap_paragraph(text: str) -> str:
    return textwrap.fill(text, LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
