import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from scipy.spatial.distance import pdist
from support import (
    RINGS,
    SHORT_TRAINING,
    SMALL_MNIST,
    make_analysis_config,
    make_results,
    make_tables,
    read_csv,
)

from initlab.report import layout, score_figures, sources

NAMES = ["a<b", "my_init$2$", "=x", "<script>alert(1)</script>", "[50% & #1|\\x]", "_初期"]


def load_cells(path):
    return sources.load_source(make_analysis_config(f"source={path}")).cells


def write_results(arms, path="in.csv"):
    lines = ["dataset,activation,init,network,amse"]
    lines += [
        f"d,relu,{name},{i},{v}" for name, values in arms.items() for i, v in enumerate(values)
    ]
    Path(path).write_text("\n".join(lines), encoding="utf-8")
    return lines


@pytest.mark.reference
def test_published_p_values_match_to_three_decimals(analyze, reference):
    analyze(f"source='{reference}/reference/published_amse.csv'", "out=out")

    def read_p_values(path):
        return {
            (r["dataset"], r["activation"], frozenset((r["init_a"], r["init_b"]))): round(
                float(r["p"]), 3
            )
            for r in read_csv(path)
        }

    actual = read_p_values("out/comparisons.csv")
    assert len(actual) == 60 and actual == read_p_values(
        reference / "reference/published_p_values.csv"
    )
    page = Path("out/report.html").read_text()
    assert page.count(">held<") == 6 and "Per-layer statistics" not in page


def test_study_report_has_every_section_and_csv_round_trips(train, analyze):
    sweep = ("init=he,lsuv", "optimizer.lr=0.045,1e9", "init.gain=1,0.5", "model=standard")
    train("-m", *sweep, "model.output=linear", *SMALL_MNIST, "networks=6", "study=s")
    assert "Mann-Whitney p" not in analyze("out=a").out
    page = Path("a/report.html").read_text()
    for section in (
        "As optimizer.lr varies",
        "As init.gain varies",
        "Per-layer statistics",
        "Initial weights",
        "study=s",
    ):
        assert section in page
    assert "Against the paper" not in page and not re.search(r'(src|href)="(?!data:)', page)
    assert {p.stem for p in Path("a").glob("*.png")} == {p.stem for p in Path("a").glob("*.pdf")}
    diverged = [row for row in read_csv("a/networks.csv") if row["diverged"] == "True"]
    assert len(diverged) == 24 and {row["amse"] for row in diverged} == {"inf"}

    analyze("source=a/networks.csv", "out=b", "report=false")
    for name in ("networks.csv", "summary.csv", "comparisons.csv"):
        assert Path("a", name).read_text() == Path("b", name).read_text()
    assert "overwrite" in analyze("source=a/networks.csv", "out=a", fails=True).err


def test_paper_protocol_is_recognized(train, analyze):
    train("-m", "init=he,nox", "networks=2")
    out = analyze("out=out").out
    assert (
        out.index("mnist, relu: ") < out.index("Mann-Whitney p") and "nox (Glorot uniform)" in out
    )
    page = Path("out/report.html").read_text()
    assert "0.4251" in page and "Nox and He are alike" in page


def test_arm_names_are_escaped_and_output_is_deterministic(analyze):
    write_results({name: np.arange(8) + i for i, name in enumerate(NAMES)})
    runs = []
    for _ in range(2):
        analyze("source=in.csv", "out=out")
        runs.append({path: path.read_bytes() for path in Path("out").iterdir()})
    assert runs[0] == runs[1]
    page, markdown = Path("out/report.html").read_text(), Path("out/tables.md").read_text()
    assert "<script>" not in page + markdown and "a&lt;b" in page and r"my\_init\$2\$" in markdown
    assert "'=x" in {row["init"] for row in read_csv("out/summary.csv")}
    assert {c.settings["init"] for c in load_cells("out/networks.csv")} == set(NAMES)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(analyze):
    write_results(
        {name: np.arange(8) + i for i, name in enumerate([*NAMES, "σ^2~é{", "Δ ≤ ±1/√n"])}
    )
    analyze("source=in.csv", "out=.")
    assert (
        r"\Delta" in Path("results.tex").read_text() and r"\leq" in Path("results.tex").read_text()
    )
    Path("page.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\sloppy\input{methods}\input{results}\end{document}"
    )
    for name in ("tables.tex", "page.tex"):
        run = subprocess.run(["pdflatex", "-halt-on-error", name], capture_output=True)
        assert run.returncode == 0 and b"Overfull" not in run.stdout, run.stdout[-2000:]


def test_outlier_does_not_change_axis_limits():
    write_results({"he": [0.3, 0.4, 0.5, 1e30, 8e247, "nan"], "nox": [0.35, 0.45]})
    tables = make_tables(load_cells("in.csv"))
    (axes,) = score_figures.plot_boxplots(tables, layout.assign_line_styles(tables)).axes
    assert 0.5 < axes.get_xlim()[1] < 0.6
    assert [text.get_text() for text in axes.texts] == ["2 off scale\n1 diverged"]


def test_spreadsheet_csv_with_repeated_rows_equals_clean_file(analyze):
    lines = write_results({"he": [0.5, 0.25, 0.75], "nox": [1.5, 2.5]})
    saved = [line.replace(",", ";").replace(".", ",").replace("he", "He") for line in lines]
    Path("b.csv").write_text("\n".join(["Results", "", saved[0].upper(), *saved[:0:-1], saved[1]]))
    for name in ("in", "b"):
        assert (
            "unequal numbers of networks (he 3, nox 2)"
            in analyze(f"source={name}.csv", f"out={name}", "report=false").out
        )
    assert Path("in/networks.csv").read_text() == Path("b/networks.csv").read_text()


def test_table_report_omits_the_paper(train, analyze):
    train("-m", "init=he,trunc_normal", *RINGS, *SHORT_TRAINING, "study=s")
    out = analyze("names.he=Kaiming").out
    assert "\nKaiming is best at this learning rate." in out
    directory = Path("results/s/report")
    for name in ("report.html", "tables.md", "methods.md"):
        text = re.sub(r'src="data:[^"]*"', "", (directory / name).read_text())
        assert "the paper" not in text.lower() and ">0.000<" not in text and " 0.000 " not in text
    assert "| Kaiming | **0." in (directory / "results.md").read_text()
    methods = (directory / "methods.md").read_text()
    assert "cross-entropy for 60 steps of SGD" in methods and "Delving deep" in methods


def test_several_datasets_get_mean_rank(analyze):
    rows = [
        f"{d},{arm},{i + 9 * ((arm == 'x') == (d == 'c'))}"
        for d in "abc"
        for arm in "xy"
        for i in range(8)
    ]
    Path("in.csv").write_text("\n".join(["dataset,method,loss", *rows]))
    analyze("source=in.csv", "out=out")
    header, _, x, y = Path("out/results.md").read_text().splitlines()[:4]
    assert header == "|  | a | b | c | mean rank |"
    assert x.endswith("| 1.3 |") and y.endswith("| 1.7 |") and x.count("**") == 4


def test_colors_are_stable_and_distinguishable():
    def get_colors(*names):
        styles = layout.assign_line_styles(
            make_tables([make_results(name, [1, 2]) for name in names])
        )
        return {name: styles[name]["color"] for name in names}

    assert get_colors("mine", "lsuv").items() <= get_colors("he", "lsuv", "mine", "zeta").items()
    palette = layout.PALETTE
    assert len(set(get_colors(*(f"n{i}" for i in range(len(palette)))).values())) == len(palette)
    rgb = np.array([to_rgb(color) for color in palette])
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    x, y, z = np.cbrt(np.maximum(to_xyz @ linear.T, 0.0026))
    assert pdist(np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])).min() > 20  # in CIELAB


def test_wide_range_gets_labelled_log_axis():
    tables = make_tables([make_results("he", [0.01, 0.02]), make_results("nox", [0.05, 0.09])])
    figure = score_figures.plot_boxplots(tables, layout.assign_line_styles(tables))
    assert figure.axes[0].get_xlabel() == "AMSE (log scale)" and figure.get_figwidth() <= 7


def test_report_replaces_only_its_unmodified_files(analyze):
    write_results({"he": range(8), "nox": range(8)})
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    analyze("source=in.csv", "out=out")
    analyze("source=in.csv", "out=out", "report=false")
    names = {path.name for path in Path("out").iterdir()} - {".initlab.json", "notes.txt"}
    assert names == {"networks.csv", "summary.csv", "comparisons.csv", "boxplots.png"}
    for name in ("report.html", "summary.csv"):
        Path("out", name).write_text("mine")
        before = {path: path.read_bytes() for path in Path("out").iterdir()}
        assert "would be overwritten" in analyze("source=in.csv", "out=out", fails=True).err
        assert before == {path: path.read_bytes() for path in Path("out").iterdir()}
        Path("out", name).unlink()
    assert Path("out/notes.txt").read_text() == "mine"


def test_sources_with_equal_names_get_separate_directories(analyze):
    for directory in ("a", "b", "a", "b"):
        Path(directory).mkdir(exist_ok=True)
        write_results({directory: range(3)}, f"{directory}/in.csv")
        analyze(f"source={directory}/in.csv", "report=false")
    arms = [
        read_csv(path)[0]["init"] for path in sorted(Path().glob("results/*/report/summary.csv"))
    ]
    assert arms == ["a", "b"]


def test_select_filters_cells(train, analyze):
    train("-m", "init=he,nox,lecun", "model.hidden=[4],[4,4]", *SMALL_MNIST, "networks=2")
    assert (
        ": 4 networks."
        in analyze("select.init=he,nox", "select.model.hidden=[4,4]", "report=false").out
    )
    assert "Did you mean he?" in analyze("select.init=kaiming", fails=True).err
    assert "baseline cannot be 'x'" in analyze("baseline=x", fails=True).err


def test_missing_study_raises_error(analyze):
    assert "no study in results" in analyze(fails=True).err
    assert "no study 'x'" in analyze("study=x", fails=True).err


def test_copied_report_files_without_manifest_are_never_overwritten_or_deleted(analyze):
    write_results({"he": range(8), "nox": range(8)})
    analyze("source=in.csv", "out=report", "report=false")
    shutil.copytree("report", "paper", ignore=shutil.ignore_patterns(".*"))
    for name in ("results.tex", "boxplots_final.pdf", "trend_sales.png"):
        Path("paper", name).write_text("edited")
    before = {path: path.read_bytes() for path in Path("paper").iterdir()}
    assert "would be overwritten" in analyze("source=in.csv", "out=paper", fails=True).err
    assert before == {path: path.read_bytes() for path in Path("paper").iterdir()}
