import importlib.util
import json
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import soxr
from hypothesis import given, strategies as st
from jax.scipy.linalg import cho_solve

from asc_jax import UserError, load_model
from asc_jax.backbones import yamnet
from asc_jax.features import spectral
from asc_jax.inference import export
from asc_jax.inference.converter import replay_jaxpr
from asc_jax.inference.onnx_passes import factorise_weights
from asc_jax.systems import Fitted, System, register_system
from asc_jax.systems.conditioning import resample_waveform
from tests.data import layouts
from tests.runs.harness import ROOT, run_command, train_system, write_dataset

EXAMPLE_PATH = ROOT / "examples/run_onnx.py"


@pytest.fixture(scope="module")
def scenes_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    clip_table = write_dataset(directory, channel_count=1, clips_per_class=8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "asc_jax.backbones.yamnet.read_yamnet", lambda _: yamnet.generate_random_weights()
        )
        train_system("scenes", clip_table, directory / "run", scenes__segment_s=1, scenes__views=0)
    return directory / "run"


@pytest.fixture(scope="module")
def onnx_path(scenes_run):
    path = scenes_run.parent / "model.onnx"
    assert run_command("export", "--model", scenes_run, "--window_s=1.5", "--output", path) == 0
    return path


def make_waveforms():
    tones = [
        layouts.generate_tone(class_index, 7, 32000, duration_s=1.5)[:, 0]
        for class_index in range(3)
    ]
    return [*tones, (tones[0] + tones[1]) / 2, tones[2] * (np.arange(48000) % 9000 < 700)]


def test_onnx_model_matches_predict(scenes_run, onnx_path):
    session, model = onnxruntime.InferenceSession(onnx_path), load_model(scenes_run)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["classes"]), int(metadata["rate_hz"])) == (model.classes, 32000)
    assert [(node.name, node.shape) for node in session.get_inputs()] == [("wave", [48000])]
    assert [node.name for node in session.get_outputs()] == ["probabilities", "familiar"]
    probabilities, is_in_distribution = zip(
        *(session.run(None, {"wave": waveform}) for waveform in make_waveforms()), strict=True
    )
    expected = model.predict(make_waveforms(), rate_hz=32000)
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-3)
    np.testing.assert_array_equal(is_in_distribution, expected.familiar)
    # In float32, YAMNet alone would take 15 MB.
    assert onnx_path.stat().st_size < 7e6
    # YAMNet's stem, depthwise and pointwise layers must be Conv nodes, the fastest in ONNX Runtime.
    assert sum(node.op_type == "Conv" for node in onnx.load(onnx_path).graph.node) >= 27
    onnx.checker.check_model(onnx_path)
    assert "jax2onnx" not in sys.modules


def test_onnx_example_prints_the_timeline_labels(scenes_run, onnx_path, tmp_path, capsys):
    soundfile.write(path := tmp_path / "a.wav", np.concatenate(make_waveforms()[:3])[:-5000], 32000)
    runpy.run_path(str(EXAMPLE_PATH))["main"](str(onnx_path), str(path))
    labels = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    assert labels == load_model(scenes_run).timeline(path, window_s=1.5).labels


def test_export_with_a_batch_axis_resamples_as_predict_does(get_trained_run, tmp_path, capsys):
    run, path = get_trained_run("baseline"), tmp_path / "model.onnx"
    flags = "--window_s=1.5", "--rate_hz=48000", "--batch_axis"
    assert run_command("export", "--model", run, "--output", path, *flags) == 0
    session, model = onnxruntime.InferenceSession(path), load_model(run)
    onnx.checker.check_model(path)
    assert session.get_modelmeta().custom_metadata_map["rate_hz"] == "48000"
    shapes = [(node.name, node.shape) for node in (*session.get_inputs(), *session.get_outputs())]
    assert shapes == [("wave", ["batch", 72000]), ("probabilities", ["batch", 3])]
    waveforms = np.stack([soxr.resample(waveform, 32000, 48000) for waveform in make_waveforms()])
    waveforms[1, 5000:40000] = 0
    expected = model.predict(list(waveforms), rate_hz=48000)
    for size in (1, 5):
        (probabilities,) = session.run(None, {"wave": waveforms[:size]})
        np.testing.assert_allclose(probabilities, expected.probabilities[:size], atol=1e-3)
    soundfile.write(audio_path := tmp_path / "a.wav", waveforms[2], 48000)
    capsys.readouterr()
    runpy.run_path(str(EXAMPLE_PATH))["main"](str(path), str(audio_path))
    assert capsys.readouterr().out.split("\t")[1] == expected.labels[2]


@pytest.mark.parametrize(
    ("input_rate_hz", "rate_hz"),
    [
        (16000, 32000),
        (44100, 32000),
        (48000, 44100),
        (11025, 32000),
        (192000, 16000),
        (4000, 44100),
    ],
)
def test_resample_waveform_equals_soxr(input_rate_hz, rate_hz):
    waveform = np.random.default_rng(0).normal(size=(5003, 2)).astype("f")
    actual = jax.jit(resample_waveform, static_argnums=(1, 2))(waveform, input_rate_hz, rate_hz)
    np.testing.assert_allclose(actual, soxr.resample(waveform, input_rate_hz, rate_hz), atol=2e-5)


@given(st.integers(0, 999), st.integers(0, 2), st.integers(1, 127))
def test_factorise_weights_selects_the_narrowest_exact_type(seed, axis, max_level):
    rng, shape = np.random.default_rng(seed), (6, 9, 12)
    levels = rng.integers(-max_level, max_level + 1, shape).astype("f")
    scales = rng.lognormal(-5, 3, shape).astype("f").max(tuple({0, 1, 2} - {axis}), keepdims=True)
    scales.flat[0] = 0
    actual_levels, actual_scales = factorise_weights(levels * scales)
    assert (actual_levels.dtype, actual_scales.size) == (np.int8, shape[axis])
    np.testing.assert_allclose(actual_levels * actual_scales, levels * scales, rtol=3e-7)
    weights = rng.normal(size=shape).astype("f")
    assert factorise_weights(weights) == []
    (half_weights,) = factorise_weights(weights.astype(np.float16).astype("f"))
    np.testing.assert_array_equal(half_weights, weights.astype(np.float16), strict=True)


def test_export_replaces_a_previous_file_only_after_verification(
    scenes_run, onnx_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(export, "_convert_in_subprocess", lambda *_: onnx.load(onnx_path))
    (path := tmp_path / "a.onnx").write_bytes(previous_content := onnx_path.read_bytes()[:99])
    # The stubbed converter returns the two-fold ensemble, which differs from fold 1.
    with pytest.raises(UserError, match=r"scenes cannot be exported.*probabilities differ by"):
        load_model(scenes_run, fold=1).export(path, window_s=1.5)
    assert path.read_bytes() == previous_content
    assert load_model(scenes_run).export(path, window_s=1.5).max_difference < 1e-3
    assert [entry.stat().st_size for entry in tmp_path.iterdir()] == [onnx_path.stat().st_size]


def test_export_rejects_invalid_arguments_and_missing_extra(
    scenes_run, tmp_path, capsys, monkeypatch
):
    (third_party_path := tmp_path / "foreign.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")

    def capture_export_error(*flags):
        assert run_command("export", "--model", scenes_run, *flags) == 1
        return capsys.readouterr().err

    assert "not an earlier export" in capture_export_error("--output", third_party_path)
    with pytest.raises(UserError, match="not an earlier export"):
        load_model(scenes_run).export(third_party_path)
    assert "from 0.1 to 60" in capture_export_error("--output", tmp_path / "a", "--window_s=nan")
    output_flag = f"--output={tmp_path / 'a'}"
    assert "from 4000 to 192000" in capture_export_error(output_flag, "--rate_hz=16")
    assert "Use a standard rate" in capture_export_error(output_flag, "--rate_hz=44101")
    with pytest.raises(UserError, match="must be an integer"):
        load_model(scenes_run).export(tmp_path / "a", rate_hz=16000.5)
    monkeypatch.setattr(export, "_MAX_WEIGHT_BYTES", 4e6)
    assert "Export one fold" in capture_export_error(output_flag)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "'export' extra" in capture_export_error("--output", tmp_path / "a")
    assert list(tmp_path.iterdir()) == [third_party_path]


def test_export_rejects_a_system_without_pure_extract(clip_table, tmp_path):
    class ImpureSystem(System):
        rate_hz = 8000

        def extract(self, blocks):
            return {"x": np.zeros(1)}

        def fit(self, task):
            return Fitted({}, ("all",))

        def score(self, arrays, clips):
            return np.full((1, len(clips), 3), 1 / 3)

    register_system("impure", ImpureSystem)
    overrides = {"system": "impure", "name": "custom", "data__folds": 1}
    train_system("baseline", clip_table, tmp_path / "run", **overrides)
    with pytest.raises(UserError, match=r"custom cannot be exported.*'impure' has no pure_extract"):
        load_model(tmp_path / "run").export(tmp_path / "a.onnx")


def test_replay_merges_only_calls_with_equal_inputs():
    scale_sine = jax.jit(lambda x, scale: scale * jnp.sin(x))
    x, scales = np.arange(4, dtype="f"), [np.full(4, value, "f") for value in (2, 3, 2)]
    jaxpr = jax.make_jaxpr(lambda x: [scale_sine(x, scale) for scale in scales])(x)
    replay_function = jax.jit(lambda x: replay_jaxpr(jaxpr, x))
    assert str(replay_function.trace(x).jaxpr).count(" sin ") == 2
    np.testing.assert_allclose(replay_function(x), scales * np.sin(x), rtol=1e-6)


def solve_with_cholesky(x):
    gram_matrix = x.reshape(2, 6, -1) @ x.reshape(2, 6, -1).mT + jnp.eye(6)
    return cho_solve((jnp.linalg.cholesky(gram_matrix), True), x[:24].reshape(2, 6, 2))


def scan_slices(x):
    def accumulate_slice(total, start):
        return total / 2 + jax.lax.dynamic_slice_in_dim(x, start, 5), total

    return jax.lax.scan(accumulate_slice, x[:5], np.array([3, 999, 40]), reverse=True)


@pytest.mark.parametrize(
    ("function", "primitive"),
    [
        *((lambda x, n=n: abs(jnp.fft.rfft(x[: 2 * n].reshape(2, n))), "fft") for n in (7, 250)),
        (lambda x: jnp.fft.rfft(x[:45]) * 2j, "fft"),
        (lambda x: spectral.log_mel(x.reshape(2, -1), rate_hz=4000, bands=8), "fft"),
        (lambda x: spectral._slice_frames(x.reshape(2, -1), np.arange(0, 200, 40), 128), "gather"),
        (lambda x: jnp.sort(x.reshape(2, -1)), "sort"),
        (lambda x: x**3 + x**2, "integer_pow"),
        (solve_with_cholesky, "cholesky"),
        (scan_slices, "scan"),
        (
            lambda x: jax.lax.platform_dependent(x, default=jnp.square, onnx=lambda x: x * x),
            "square",
        ),
        (lambda x: x.reshape(2, 5, 6, 10) @ np.arange(30, dtype="f").reshape(10, 3), "dot_general"),
    ],
)
def test_replay_preserves_values_and_eliminates_the_primitive(function, primitive):
    x = np.random.default_rng(0).normal(size=600).astype("f")
    jaxpr = jax.make_jaxpr(function)(x)
    replay_function = jax.jit(lambda x: replay_jaxpr(jaxpr, x))
    assert f" {primitive}[" in str(jaxpr) or f" {primitive} " in str(jaxpr)
    assert primitive not in str(replay_function.trace(x).jaxpr)
    for actual, expected in zip(
        replay_function(x), jax.tree.leaves(jax.jit(function)(x)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
