"""The Jinja environment, with filters that escape the user's text for Markdown and LaTeX."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from pylatexenc.latexencode import unicode_to_latex

# pdflatex has default fonts only for Latin and Greek letters and common symbols.
UNSUPPORTED_LATEX_PATTERN = re.compile(r"[^ -~¡-ſΑ-ΡΣ-Ωα-ω–—‘’“”†…←→∑−√∞≈≠≤≥]")
PLAIN_LATEX_PATTERN = re.compile(r"[A-Za-z\d .,():/=+-]*")


def create_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("initlab.report"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"markdown": escape_markdown, "latex": escape_latex}
    return environment


def escape_markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|$~#!]", r"\\\g<0>", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;")


def escape_latex(text: str) -> str:
    """Return `text` as a LaTeX group. An unsupported character becomes its code point."""
    text = " ".join(text.split())
    text = UNSUPPORTED_LATEX_PATTERN.sub(lambda match: f"<U+{ord(match[0]):04X}>", text)
    if not PLAIN_LATEX_PATTERN.fullmatch(text):  # The conversion is slow, and rarely needed.
        text = unicode_to_latex(text, unknown_char_policy="unihex", unknown_char_warning=False)
    text = re.sub(r"\\ensuremath\{\\sqrt\{\}\}([a-z])", r"\\ensuremath{\\sqrt{\1}}", text)
    return "{" + text + "}"
