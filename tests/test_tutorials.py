"""Runs the tutorials' code blocks as typed."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs.harness import parse_table, read_results

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def read_code(page_name, language):
    page = (ROOT / "docs" / page_name).read_text()
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL))


def run_shell(script):
    return subprocess.run(
        ["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_system4_tutorial_assertions_hold():
    namespace = {}
    exec(read_code("tutorial-system4.md", "python"), namespace)
    assert namespace["initial_kernel"].shape == (650, 64)


def test_recordings_tutorial_labels_both_windows(yamnet_weights):
    exec(read_code("tutorial-recordings.md", "python"), {})
    script = read_code("tutorial-recordings.md", "sh").replace(
        "--config=scenes", f"--config=scenes --config.backbone.weights={yamnet_weights}"
    )
    onnx_rows = [line.split("\t") for line in run_shell(script).splitlines()[-2:]]
    header, rows = parse_table(Path("timeline.tsv").read_text())
    assert [row[header.index("scene_label")] for row in rows] == ["engine", "alarm"]
    assert [row[1] for row in onnx_rows] == ["engine", "alarm"]


def test_unlabelled_tutorial_writes_the_expected_labels_and_report(
    yamnet_weights, tmp_path, monkeypatch
):
    (tmp_path / "cache/weights").mkdir(parents=True)
    shutil.copy(yamnet_weights, tmp_path / "cache/weights")
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    page, namespace = (ROOT / "docs/tutorial-unlabelled.md").read_text(), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "sh":
            run_shell(code)
        else:
            exec(code, namespace)
    rows = parse_table(Path("week.tsv").read_text())[1]
    assert [row[1] for row in rows] == [*itertools.chain(*namespace["true_labels"].values())]
    assert read_results(Path("runs/week"))["clips"] == 5
    assert "2024-05-12" in Path("week.html").read_text()
