"""Times CLI commands with a cold cache and with a warm cache.

    python -m benchmarks.commands DIR RUN...
    python -m benchmarks.commands DIR --class_count=200 [--rows=PATTERN]

The first writes about 30 GB of synthetic audio to DIR, and times the model of each finished RUN.
The second trains one fold on 1,000 short clips, and times the commands that use the results.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax import load_model
from benchmarks.corpora import write_corpus, write_recording, write_short_corpus
from benchmarks.harness import time_function

LAUNCH_PATH = Path(__file__).parents[1] / "launch.py"
# A child process inherits its parent's peak memory, so a minimal interpreter starts each command.
MEASUREMENT_SCRIPT = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)"""


class ResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_gb: float


def run_command(arguments: Sequence[object], cache_directory: str) -> ResourceUsage:
    command = [sys.executable, LAUNCH_PATH, *map(str, arguments)]
    process = subprocess.run(
        [sys.executable, "-c", MEASUREMENT_SCRIPT, *command],
        env=os.environ | {"ASC_JAX_CACHE": cache_directory},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"{arguments} failed:\n{process.stderr}")
    return ResourceUsage(*map(float, process.stdout.split()))


def print_row(title: str, *arguments: object, warm_run_count: int = 1) -> None:
    with tempfile.TemporaryDirectory() as cache_directory:
        usages = [run_command(arguments, cache_directory) for _ in range(1 + warm_run_count)]
    cold_usage, warm_usage = usages[0], ResourceUsage(*np.median(usages[1:], axis=0))
    cells = (f"{usage.wall_s:.2f} ({usage.cpu_s:.2f})" for usage in (cold_usage, warm_usage))
    peak_gb = max(usage.peak_gb for usage in usages)
    print(f"| {title} | {' | '.join(cells)} | {peak_gb:.2f} |", flush=True)


def print_model_rows(directory: Path, run_directory: Path) -> None:
    table_path = write_corpus(
        directory / "lengths", np.linspace(1, 10, 1000).tolist(), channel_count=1
    )
    labelled_path, classes = table_path.with_name("labelled.csv"), load_model(run_directory).classes
    lines = (f"audio/0/{index}.wav,{classes[index % len(classes)]}\n" for index in range(1000))
    labelled_path.write_text("filename,label\n" + "".join(lines))
    short_path, long_path = (
        write_recording(directory / f"{minutes}.wav", minutes, 44100) for minutes in (18, 180)
    )
    hour_path = write_recording(directory / "192k.wav", 60, 192000)
    timeline_flags = ("--window_s=10", "--output", directory / "timeline.tsv")
    workdir_flags = ("--workdir", directory / "run", "--overwrite")
    commands = {
        "`predict`, one clip of 5 s": ("predict", table_path.parent / "audio/0/444.wav"),
        "`predict`, 1,000 clips of 1 to 10 s": ("predict", table_path.parent),
        "`embed`, 1,000 clips": (
            "embed",
            table_path.parent,
            "--output",
            directory / "embedded.npz",
        ),
        "`evaluate`, 1,000 clips": ("evaluate", labelled_path, *workdir_flags),
        "timeline of 18 minutes, stereo": ("predict", short_path, *timeline_flags),
        "timeline of 3 hours": ("predict", long_path, *timeline_flags),
        "an hour at 192 kHz as one clip": ("predict", hour_path),
    }
    for title, arguments in commands.items():
        print_row(f"`{run_directory.name}`: {title}", *arguments, "--model", run_directory)
    clip_path = table_path.parent / "audio/0/444.wav"
    print_python_rows(run_directory, {"one clip": clip_path, "1,000 clips": table_path.parent})


def print_python_rows(run_directory: Path, audio_paths: dict[str, Path]) -> None:
    """Times the first `predict` call, which may include compilation, and a warm call."""
    model = load_model(run_directory)
    for title, audio in audio_paths.items():
        timing = time_function(functools.partial(model.predict, audio), repeat_count=1)
        cells = f"{timing.first_s:.2f} | {timing.median_s:.2f} |"
        print(f"| `{run_directory.name}`: Python, {title} | {cells} |")


def list_class_count_commands(directory: Path, class_count: int) -> dict[str, list[object]]:
    """Returns arguments by title. A command may require the output of an earlier one."""
    table_path = write_short_corpus(directory, class_count)
    audio_directory, output_directory = directory / "fold1", directory / str(class_count)
    header, *rows = table_path.read_text().splitlines(keepends=True)
    test_path = table_path.with_suffix(".test.csv")
    test_path.write_text(header + "".join(row for row in rows if row.startswith("fold1/")))
    index_directory, clip_path = directory / "index", audio_directory / "0.wav"
    random_weights_flag = "--config.backbone.weights=random"

    def get_workdir_flags(name: str) -> list[object]:
        return ["--workdir", output_directory / name, "--overwrite"]

    commands: dict[str, list[object]] = {"inspect": ["inspect", table_path]}
    names = "scenes", "layerwise", "baseline"
    for name in names:
        commands[f"train {name}"] = [
            *(f"--config={name}", f"--config.data.source={table_path}", "--config.data.folds=1"),
            *([] if name == "baseline" else [random_weights_flag]),
            *get_workdir_flags(name),
        ]
    for name in names:
        model_flags = "--model", output_directory / name
        commands[f"predict {name}"] = ["predict", clip_path, *model_flags]
        evaluation_flags = get_workdir_flags(f"{name}-evaluation")
        commands[f"evaluate {name}"] = ["evaluate", test_path, *model_flags, *evaluation_flags]
        onnx_path = output_directory / f"{name}.onnx"
        commands[f"export {name}"] = ["export", *model_flags, "--output", onnx_path]
    run_directories = [output_directory / name for name in names]
    return commands | {
        "compare": ["compare", *run_directories, "--workdir", output_directory / "comparison"],
        "fuse": ["fuse", *run_directories, *get_workdir_flags("fusion")],
        "index": [
            "index",
            table_path,
            "--workdir",
            index_directory,
            "--window_s=1",
            random_weights_flag,
        ],
        "search": ["search", index_directory, "--audio", clip_path],
        "suggest": ["suggest", index_directory, "--labels", test_path],
    }


def print_class_count_rows(directory: Path, class_count: int, title_pattern: str) -> None:
    for title, arguments in list_class_count_commands(directory, class_count).items():
        if re.search(title_pattern, title):
            print_row(title, *arguments)
    if re.search(title_pattern, "Python"):
        audio_paths = {"one clip": directory / "fold1/0.wav", "200 clips": directory / "fold1"}
        print_python_rows(directory / str(class_count) / "scenes", audio_paths)


def print_large_input_rows(directory: Path, run_directories: Sequence[Path]) -> None:
    print_row("`--help`", "--help", warm_run_count=5)
    for run_directory in run_directories:
        print_model_rows(directory, run_directory)
    table_path = write_corpus(
        directory / "large_corpus", [1.0] * 230_350, channel_count=1, subtype="PCM_16"
    )
    print_row("`inspect`, 230,350 clips of 1 s", "inspect", table_path)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("runs", type=Path, nargs="*")
    parser.add_argument("--class_count", type=int, help="From 2 to 200.")
    parser.add_argument("--rows", default="", help="A regular expression that selects titles.")
    flags = parser.parse_args()
    print("| command | cold, s (CPU) | warm, s (CPU) | peak memory, GB |\n" + "| --- " * 4 + "|")
    if flags.class_count:
        print_class_count_rows(flags.directory, flags.class_count, flags.rows)
    else:
        print_large_input_rows(flags.directory, flags.runs)


if __name__ == "__main__":
    main()
