import jax
import numpy as np
import pytest
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal, special

from asc_jax.backbones import load_backbone, pretrained
from asc_jax.backbones.yamnet import generate_random_weights, split_windows
from asc_jax.data.audio.windows import windows
from asc_jax.errors import UserError
from asc_jax.models import yamnet
from asc_jax.storage import weights
from tests.backbones import reference
from tests.backbones.reference import assert_layers_close, make_backbone_config, make_noise


@pytest.fixture(scope="module")
def backbone():
    return load_backbone(make_backbone_config("yamnet", "missing"), generate_random_weights())


@pytest.fixture(scope="module")
def recordings(real_data):
    directories = sorted((real_data / "esc10").glob("0*"))
    paths = [min(directory.glob("*.ogg")) for directory in directories]
    return [soxr.resample(*soundfile.read(path, dtype="float32"), 16_000) for path in paths]


def run_reference_yamnet(variables, waveform):
    """Returns the layer outputs for the first patch, computed in float64 NumPy."""
    params = variables["params"]

    def convolve_depthwise(x, layer, stride):
        paddings = [(-(-size // stride) - 1) * stride + 3 - size for size in x.shape[:2]]
        x = np.pad(x, [*((padding // 2, padding - padding // 2) for padding in paddings), (0, 0)])
        patches = sliding_window_view(x, (3, 3), (0, 1))[::stride, ::stride]
        x = (patches * layer["kernel"].transpose(2, 0, 1)).sum((3, 4)) + layer["bias"]
        return x.clip(0, 6)

    frames = sliding_window_view(waveform[:15_600].astype(float), 400)[::160]
    spectra = np.abs(np.fft.rfft(frames * signal.get_window("hann", 400), 512))
    log_mel = np.log(spectra @ variables["constants"]["mel"] + 0.001)
    x, outputs = convolve_depthwise(log_mel[..., None], params["stem"], 2), {}
    for number in range(1, 14):
        block = params[f"block{number}"]
        x = convolve_depthwise(x, block["depthwise"], 2 if number in (2, 4, 6, 12) else 1)
        x = (x @ block["pointwise"]["kernel"] + block["pointwise"]["bias"]).clip(0, 6)
        outputs[f"block{number}"] = x
    outputs["logits"] = x.mean((0, 1)) @ params["logits"]["kernel"] + params["logits"]["bias"]
    return outputs


def test_pretrained_outputs_match_reference(yamnet_weights, recordings):
    module, variables = pretrained("yamnet", yamnet_weights)
    apply_model = jax.jit(module.apply)
    for waveform in recordings[1:4]:
        outputs = apply_model(variables, waveform[:15_600])
        actual = {name: output[0] for name, output in outputs.items()}
        assert_layers_close(actual, run_reference_yamnet(variables, waveform))


def test_scores_match_litert_within_quantisation_error(yamnet_weights, recordings):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(yamnet_weights))
    interpreter.allocate_tensors()
    module, variables = pretrained("yamnet", yamnet_weights)
    apply_model, actual, expected = jax.jit(module.apply), [], []
    for waveform in recordings:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], waveform[:15_600])
        interpreter.invoke()
        expected.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0])
        actual.append(special.expit(apply_model(variables, waveform[:15_600])["logits"][0]))
    errors = np.abs(np.subtract(actual, expected))
    print(f"maximum error {errors.max():.3f}, mean {errors.mean():.5f}")
    # LiteRT quantises the logits in steps of 0.35, which changes a score by up to 0.087.
    assert errors.max() < 2 * 0.087
    assert errors.mean() < 1 / 256
    names = weights.get_yamnet_class_names(weights.read_yamnet(yamnet_weights))
    assert "Rain" in [names[index] for index in np.argsort(-actual[1])[:5]]


@pytest.mark.parametrize(
    ("sample_count", "starts", "pooling"),
    [
        (700, [0], "max"),
        (40_000, [0, 16_000, 24_000], "sum"),
        (60_000, [0, 16_000, 32_000, 44_000], "mean_std"),
    ],
)
def test_pool_uses_one_patch_per_second(backbone, sample_count, starts, pooling):
    waveform = make_noise(sample_count) * np.linspace(0.1, 1, sample_count, dtype=np.float32)
    patches = [np.resize(waveform[start:], 16_000) for start in starts]
    outputs = [run_reference_yamnet(backbone.variables, patch) for patch in patches]
    layers = {
        name: np.vstack(
            [output[name] if name == "logits" else output[name].mean(1) for output in outputs]
        )
        for name in yamnet.OUTPUT_WIDTHS
    }
    actual = backbone.pool(np.array_split(waveform[:, None], 3), pooling)
    assert_layers_close(actual, reference.pool_layers(layers, pooling))
    if pooling == "sum":
        pool_in_jax = jax.jit(backbone.pure_pool, static_argnums=1)
        assert_layers_close(pool_in_jax(waveform[:, None], pooling), actual)


@pytest.mark.parametrize("duration_s", [0, 1, 9, 10, 11, 20])
@pytest.mark.parametrize("tail_length", [1, 16, 17, 15_999, 16_000])
def test_split_windows_matches_one_second_timeline_windows(duration_s, tail_length):
    waveform = np.arange(16_000 * duration_s + tail_length, dtype="f")[:, None]
    blocks = np.array_split(waveform, 1 + duration_s)
    timeline_windows = windows(blocks, window=16_000, hop=16_000)
    expected = [np.resize(window, 16_000) for _, window in timeline_windows]
    actual = [window[:length] for window, length in split_windows(blocks)]
    np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))


def test_spectrogram_low_bins_are_independent_of_sample_rate():
    waveform = soxr.resample(make_noise(8000), 8000, 16_000)
    expected = yamnet.compute_spectrogram(waveform)
    actual = yamnet.compute_spectrogram(soxr.resample(waveform, 16_000, 32_000), rate_hz=32_000)
    np.testing.assert_allclose(actual[:, :257], expected, atol=1e-3 * float(expected.max()))


def test_read_yamnet_names_a_missing_or_invalid_file(tmp_path):
    with pytest.raises(UserError, match=r"not at .*yamnet\.tflite"):
        weights.read_yamnet(tmp_path)
    for content in (b"", b"<!DOCTYPE html>", np.random.default_rng(0).bytes(5000)):
        (tmp_path / "1.tflite").write_bytes(content)
        with pytest.raises(UserError, match=r"1\.tflite' does not contain YAMNet's weights"):
            weights.read_yamnet(tmp_path)
