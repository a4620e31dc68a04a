"""The tables over seeds, in TSV and LaTeX, and the figures for LaTeX."""

import csv
import re
import shutil
import statistics
import string
import subprocess

import pytest
from hypothesis import given, strategies as st

from asc_jax.analysis.comparison import compare_runs
from asc_jax.analysis.results import compute_results
from asc_jax.report import comparison, latex, tables
from tests.report.simulated import make_candidate, make_run, skip_comparison_figures

SPECIAL_LABELS = (
    "a_b & 50%",
    r"[x] \end{tabular} $#~^",
    "*" + string.punctuation,
    "=café \N{GREEK SMALL LETTER ALPHA} ą 公園 --x\n",
)


def write_sweep(directory, runs, key="network.name"):
    """Writes the comparison of `runs`, which maps (grid value, seed) to a run."""
    grid_values = {repr(run_key): {key: run_key[0]} for run_key in runs}
    named_runs = {repr(run_key): run for run_key, run in runs.items()}
    return comparison.write_sweep_comparison(directory, named_runs, grid_values, by="accuracy")


def read_rows(directory):
    with (directory / "comparison.tsv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream, dialect="excel-tab"))


@pytest.fixture(scope="module")
def special_label_directory(tmp_path_factory):
    runs = {
        (label, seed): make_run(seed=seed, margin=index + 1, metadata={"notices": ["100% & more"]})
        for index, label in enumerate(SPECIAL_LABELS)
        for seed in (0, 1)
    }
    write_sweep(directory := tmp_path_factory.mktemp("sweep"), runs)
    return directory


def test_tsv_has_the_mean_and_standard_deviation_of_each_metric(tmp_path):
    runs = {str(seed): make_run(seed=seed, margin=1, evaluation="labelled") for seed in range(3)}
    with skip_comparison_figures():
        comparison.write_comparison(tmp_path, runs | {"single": make_run(name="single")})
    row, single_row = read_rows(tmp_path)
    seeds = [compute_results(run) for run in runs.values()]
    expected_values = {"validation_accuracy": [results["tuning_accuracy"] for results in seeds]}
    for name in ("accuracy", "macro_accuracy", "log_loss", "calibration_error"):
        expected_values[name] = [results[name] for results in seeds]
        expected_values[f"evaluation_{name}"] = [results["evaluation"][name] for results in seeds]
    for name, values in expected_values.items():
        assert float(row[name]) == pytest.approx(statistics.mean(values))
        assert float(row[f"{name}_std"]) == pytest.approx(statistics.stdev(values))
        assert single_row[f"{name}_std"] == ""
    assert "best_on_validation" not in row


def test_sweep_marks_the_best_validation_row_and_shows_every_test_score(tmp_path):
    runs = {
        (1, 0): make_candidate("x", (6, 6), (24, 24)),
        (1, 1): make_candidate("x", (12, 12), (24, 24), seed=1),
        (2, 0): make_candidate("x", (10, 10), (12, 12)),
        (2, 1): make_candidate("x", (10, 10), (18, 18), seed=1),
    }
    with skip_comparison_figures():
        summary = tables.format_sweep_summary(write_sweep(tmp_path, runs, "train.epochs"))
    assert [row["best_on_validation"] for row in read_rows(tmp_path)] == ["False", "True"]
    source = (tmp_path / "comparison.tex").read_text()
    assert re.search(r"\nx \(epochs=1\) & 2 & 75.0 \$\\pm\$ 35.4 & [^&]+ & 100.0 ", source)
    assert r"\textbf{x (epochs=2)}$^\ast$ & 2 & 83.3 $\pm$ 0.0" in source
    for output in (summary, (tmp_path / "comparison.html").read_text()):
        assert "x (epochs=2)*" in output and "62.5 ± 17.7" in output
        assert "yields a test accuracy of 50.0%" in output


def test_sweep_under_the_papers_protocol_marks_no_row(tmp_path):
    runs = {(value, 0): make_run(metadata={"optimistic": True}) for value in "ab"}
    with skip_comparison_figures():
        result = write_sweep(tmp_path, runs)
    assert result["choice"] is None and "No row is marked" in result["notices"][0]
    for row in read_rows(tmp_path):
        assert row["best_on_validation"] == "False" and "validation_accuracy" not in row


def test_user_text_is_escaped_in_every_format(special_label_directory):
    assert read_rows(special_label_directory)[3]["config.network.name"].startswith("'=café")
    assert "<=>" not in (special_label_directory / "comparison.html").read_text("utf-8")
    source = (special_label_directory / "comparison.tex").read_text("utf-8")
    assert r"a\_b \& 50\%" in source and r"100\% \& more" in source
    assert source.count(r"\end{tabular}") == 1


@given(st.text())
def test_escaped_text_has_no_active_characters(text):
    escaped_text = latex.escape_latex(text)
    remainder = re.sub(r"\$\\[A-Za-z]+\$|\\[&%$#_{}~^]", "", escaped_text)
    assert not set(remainder) & set("&%$#_~^\n") and "\\\\" not in remainder
    assert remainder.count("{") == remainder.count("}")


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex with booktabs, and pdftotext",
)
@pytest.mark.parametrize("document", ["comparison", "paper"])
def test_latex_compiles_alone_and_inside_a_paper(document, special_label_directory, tmp_path):
    directory = shutil.copytree(special_label_directory, tmp_path / "sweep")
    escaped_characters = latex.escape_latex("".join(map(chr, range(0x400))))
    (directory / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\resizebox{\linewidth}{!}{\input{comparison}}\par\input{comparison}\par"
        r"\includegraphics[width=\linewidth]{comparison_grid.pdf}\par The end.\par "
        + escaped_characters
        + r"\end{document}",
        encoding="utf-8",
    )
    options = {"cwd": directory, "stdout": subprocess.PIPE, "encoding": "latin-1"}
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", document], **options)
    assert process.returncode == 0, process.stdout
    text = subprocess.run(["pdftotext", "-layout", f"{document}.pdf", "-"], **options).stdout
    assert all(part in text for part in ("b & 50%", r"\end{tabular}", "[U+516C]", "100% & more"))
    assert ("The end." in text) == (document == "paper")


def test_pdf_figures_have_no_bitmaps_or_type_3_fonts(special_label_directory):
    for name in ("accuracy", "grid"):
        content = (special_label_directory / f"comparison_{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF") and not re.search(rb"/Subtype /(Type3|Image)", content)


def test_latex_of_single_seeds_has_no_deviation():
    source = latex.render_comparison(compare_runs({"a": make_run(name="[a]")}))
    assert "\n{[}a] & 1 & " in source and r"\pm" not in source
