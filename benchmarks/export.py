"""Compares the single-core inference time of exported models with the duration of their input."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from asc_jax import load_model
from benchmarks import commands
from benchmarks.corpora import write_corpus
from benchmarks.harness import Row, Timing, require_agreement, time_function
from benchmarks.yamnet import get_weights_path

WINDOW_S, WINDOW_COUNT = 10.0, 12


def measure_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        table_path = write_corpus(directory / "clips", [5.0] * 120, channel_count=1)
        for name, override, target in (
            ("scenes", f"backbone.weights={get_weights_path()}", 100),
            ("mobile", "train.epochs=1", 300),
        ):
            flags = [f"--config={name}", f"--config.{override}", f"--workdir={directory / name}"]
            flags.append(f"--config.data.source={table_path}")
            commands.run_command(flags, f"{directory_name}/cache")
            yield measure_export(directory / name, directory / f"{name}.onnx", target)


def measure_export(run: Path, path: Path, target: float) -> Row:
    model = load_model(run)
    model.export(path, window_s=WINDOW_S)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    shape = WINDOW_COUNT, round(WINDOW_S * model.rate_hz)
    waveforms = list(np.random.default_rng(0).normal(0, 0.05, shape).astype(np.float32))
    timing = time_function(
        lambda: [session.run(None, {"wave": waveform})[0] for waveform in waveforms]
    )
    expected = model.predict(waveforms, rate_hz=model.rate_hz).probabilities
    agreement = require_agreement("probabilities", np.abs(timing.output - expected).max(), 1e-3)
    size_mb = path.stat().st_size / 1e6
    real_time_timing = Timing(WINDOW_COUNT * WINDOW_S, 0, 0, None)
    title = f"`{run.name}` exported with all folds ({size_mb:.2g} MB), on one core"
    return Row(title, "real time", timing, real_time_timing, target, agreement)
