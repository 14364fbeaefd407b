"""Run the code in the README and the manual, and check their links."""

import doctest
import itertools
import os
import re
import shlex
import subprocess
import sys
from inspect import signature
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from subprocesses import start_script, wait_for_exit
from support import ROOT

import initlab
from initlab.report.result import Result

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
PUBLIC_FUNCTIONS = [
    *(getattr(initlab, name) for name in initlab.__all__ if name.islower() and name[-1] != "_"),
    Result.load_model,
]


def get_page_id(page):
    return str(page.relative_to(ROOT))


def list_code_blocks(page, language):
    """Exclude each block that is marked as needing a download, a cluster or a GPU."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if not re.match("# Needs a (download|cluster|GPU)", block)]


def run_shell_until_script(block):
    """Yield the arguments of each `python FILE.py`, which starts faster from the fork server."""
    parts = re.split(r"^python (\S+\.py.*)\n", block.replace("\\\n", ""), flags=re.MULTILINE)
    for index, part in enumerate(parts):
        if index % 2:
            yield shlex.split(part)
        else:
            subprocess.run(["bash", "-ec", part], check=True)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_code_blocks_run(page, monkeypatch):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    assert "\n\n    " not in prose, "an indented code block would not be tested"
    python_blocks, shell_blocks = list_code_blocks(page, "python"), list_code_blocks(page, "sh")
    assert python_blocks or shell_blocks

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Workers would import torch again.
    Path("page.py").write_text("\n".join(python_blocks))
    scripts = [[Path("page.py").absolute()]] if python_blocks else []
    for arguments in itertools.chain(scripts, *map(run_shell_until_script, shell_blocks)):
        err = wait_for_exit(start_script(*arguments[1:], script=arguments[0])).err
        assert err == ""


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=get_page_id)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__name__)
def test_docstring_describes_each_argument_and_its_example_runs(function):
    for name in signature(function).parameters.keys() - {"self"}:
        assert f"{name}: " in function.__doc__
    example = doctest.DocTestParser().get_doctest(function.__doc__, {}, function.__name__, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_help_names_the_common_settings(train):
    for name in ("metric", "networks", "seed", "study"):
        assert f"`{name}`" in initlab.compare.__doc__
        assert f"  {name}=" in train("--help").out


def test_notebook_goes_from_a_diagnosis_to_a_verdict():
    def get_html(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return "".join(output.get("data", {}).get("text/html", "") for output in outputs)

    notebook = nbformat.read(ROOT / "examples/diagnose_and_compare.ipynb", as_version=4)
    stored_html = get_html(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": "."}}).execute()
    for html in (stored_html, get_html(notebook)):
        assert "vanishing: " in html and "Use " in html and html.count("data:image/png") == 2
