import io
import runpy
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import soundfile
from hypothesis import given, strategies as st

from asc_jax import load_model, read_run
from asc_jax.analysis.results import compute_results
from asc_jax.data.audio.windows import windows
from tests.runs.harness import skip_reporting

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def load_example(name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / name))


def test_balancing_example_equalises_input_weights():
    compute_weight_ratio = load_example("balancing_in_flax.py")["compute_weight_ratio"]
    assert compute_weight_ratio(0, 0) > 1.5
    assert compute_weight_ratio(1000, 100) == pytest.approx(1, abs=0.05)


def test_ivector_example_separates_two_classes():
    assert load_example("ivectors_from_arrays.py")["compute_neighbour_accuracy"]() > 0.9


def test_sweep_example_trains_one_run_per_value(tmp_path):
    with skip_reporting():
        selection = load_example("sweep.py")["sweep"](tmp_path)
    accuracies = {entry["runs"][0]: entry["tuning_accuracy"] for entry in selection["ranking"]}
    for component_count in (1, 4, 16):
        run = tmp_path / f"components-{component_count}"
        saved_model = load_model(run).ensemble.saved_model
        assert saved_model.folds[1].arrays["gmm"]["weights"].shape == (6, component_count)
        assert accuracies[selection["run"]] >= accuracies[str(run)] - 1e-9 > 1 / 6


def test_notebook_has_no_outputs_and_trains_with_its_penalty(tmp_path, monkeypatch):
    notebook = nbformat.read(EXAMPLES_DIRECTORY / "system4.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    for name in ("TMPDIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES_DIRECTORY.parent))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    (workdir,) = tmp_path.glob("system4-*")
    run = read_run(workdir)
    assert run.config["train"]["penalty"] == "norm_drift" and run.config["plugins"]["penalty_hash"]
    assert compute_results(run)["accuracy"] > 0.5  # of six classes


def encode_audio(samples, rate_hz=8000, subtype="PCM_16", file_format="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate_hz, subtype, format=file_format)
    return io.BytesIO(file.getvalue())


@given(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 1999]), st.sampled_from([1, 2, "raw"]))
def test_onnx_example_uses_the_same_windows_as_predict(window_count, tail_length, channels):
    example_globals, is_raw = load_example("run_onnx.py"), channels == "raw"
    shape = 2000 * window_count + tail_length, 1 if is_raw else channels
    samples = np.random.default_rng(shape).integers(-9000, 9000, shape, np.int16)
    file = encode_audio(samples, file_format="RAW" if is_raw else "WAV")
    actual = example_globals["make_windows"](
        example_globals["read_blocks"](file, 8000, 2000, is_raw), 2000
    )
    expected = [block.mean(1) for _, block in windows([samples / 32768], window=2000, hop=2000)]
    np.testing.assert_allclose(list(actual), expected, atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"subtype": "FLOAT"},
        {"subtype": "FLOAT", "file_format": "WAVEX"},
        {"subtype": "PCM_24"},
        {"file_format": "FLAC"},
        {"rate_hz": 16_000},
    ],
)
def test_onnx_example_rejects_unsupported_audio_formats(options):
    file = encode_audio(np.zeros(100), **options)
    with pytest.raises(SystemExit, match=r"not 16-bit PCM WAV.*sox IN -b 16 -e signed -r 8000"):
        next(load_example("run_onnx.py")["read_blocks"](file, 8000, 2000, False))
