import json

import jax
import numpy as np
import pytest
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file
from scipy import signal, special

from asc_jax.backbones import load_backbone, pretrained
from asc_jax.errors import UserError
from asc_jax.models import whisper
from asc_jax.storage import hub_checkpoints, weights
from tests.backbones.reference import (
    assert_layers_close,
    make_backbone_config,
    make_noise,
    pool_layers,
)

WIDTH, HEAD_COUNT, HIDDEN_WIDTH, LAYER_COUNT = 12, 2, 20, 2


@pytest.fixture(scope="module")
def tensors():
    """A small random encoder, with the tensor names and layouts of the published files."""
    modules = {"conv1": (WIDTH, 80, 3), "conv2": (WIDTH, WIDTH, 3), "layer_norm": (WIDTH,)}
    for layer in (f"layers.{index}" for index in range(LAYER_COUNT)):
        for projection in ("q", "k", "v", "out"):
            modules[f"{layer}.self_attn.{projection}_proj"] = WIDTH, WIDTH
        modules |= {f"{layer}.{name}_layer_norm": (WIDTH,) for name in ("self_attn", "final")}
        modules |= {f"{layer}.fc1": (HIDDEN_WIDTH, WIDTH), f"{layer}.fc2": (WIDTH, HIDDEN_WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[0] for name, shape in modules.items() if "k_proj" not in name}
    shapes["embed_positions.weight"] = 1500, WIDTH
    rng = np.random.default_rng(0)
    return {
        f"model.encoder.{name}": rng.normal(0, 0.4, shape).astype(np.float16)
        for name, shape in shapes.items()
    }


def write_model_config(directory):
    config = {"d_model": WIDTH, "encoder_attention_heads": HEAD_COUNT, "num_mel_bins": 80}
    config |= {"encoder_layers": LAYER_COUNT, "encoder_ffn_dim": HIDDEN_WIDTH}
    (directory / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def backbone(tensors, tmp_path_factory):
    directory = tmp_path_factory.mktemp("whisper")
    save_file(tensors, directory / "model.safetensors")
    write_model_config(directory)
    return load_backbone(make_backbone_config("whisper", directory))


def test_sharded_checkpoint_matches_single_file(tensors, backbone, tmp_path):
    shards = {name: f"{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        shard_tensors = {name: tensors[name] for name in shards if shards[name] == shard}
        save_file(shard_tensors, tmp_path / shard)
    shard_index = {"weight_map": shards | {"model.decoder.embed_tokens.weight": "not downloaded"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(shard_index))
    write_model_config(tmp_path)
    module, variables = pretrained("whisper", tmp_path)
    assert weights.hash_tree(variables) == weights.hash_tree(backbone.weights)
    assert (module.layers, module.width) == (LAYER_COUNT, WIDTH)
    (tmp_path / "1.safetensors").unlink()
    with pytest.raises(UserError, match=r"1\.safetensors"):
        hub_checkpoints.read_whisper(tmp_path)


def compute_reference_log_mel(waveform):
    frames = sliding_window_view(np.pad(waveform.astype(float), 200, "reflect"), 400)[::160]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", 400))) ** 2
    mel_power = (power @ whisper.make_mel_filters(80))[: max(1, len(frames) - 1)]
    log_mel = np.log10(mel_power.clip(1e-10))
    return (log_mel.clip(log_mel.max() - 8) + 4) / 4


def run_reference_encoder(tensors, waveform):
    params = {name.removeprefix("model.encoder."): tensor for name, tensor in tensors.items()}

    def apply_linear(x, name):
        kernel = params[f"{name}.weight"].reshape(-1, x.shape[1]).T
        return x @ kernel + params.get(f"{name}.bias", 0)

    def apply_layer_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    def apply_gelu(x):
        return x * special.ndtr(x)

    x = compute_reference_log_mel(waveform)
    for name, stride in (("conv1", 1), ("conv2", 2)):
        patches = sliding_window_view(np.pad(x, ((1, 1), (0, 0))), 3, axis=0)[::stride]
        x = apply_gelu(apply_linear(patches.reshape(len(patches), -1), name))
    x = x + params["embed_positions.weight"][: len(x)]
    outputs = {"embedding": x}
    for index in range(LAYER_COUNT):
        layer = f"layers.{index}"
        y = apply_layer_norm(x, f"{layer}.self_attn_layer_norm")
        projections = [apply_linear(y, f"{layer}.self_attn.{name}_proj") for name in "qkv"]
        heads = [np.hsplit(projection, HEAD_COUNT) for projection in projections]
        head_outputs = [
            special.softmax(query @ key.T / np.sqrt(WIDTH / HEAD_COUNT), axis=1) @ value
            for query, key, value in zip(*heads, strict=True)
        ]
        x = x + apply_linear(np.hstack(head_outputs), f"{layer}.self_attn.out_proj")
        y = apply_linear(apply_layer_norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
        outputs[f"layer{index + 1}"] = x = x + apply_linear(apply_gelu(y), f"{layer}.fc2")
    return outputs | {f"layer{LAYER_COUNT}": apply_layer_norm(x, "layer_norm")}


def test_mel_filters_have_unit_area_and_slaney_centres():
    filters = whisper.make_mel_filters(80)
    np.testing.assert_allclose(filters[:, 50:].sum(0) * 40, 1, atol=0.03)
    # 8 kHz is 45.245 mel, so edges are 37.24 Hz apart, and 40 Hz is just above the first peak.
    assert filters[1, 0] == pytest.approx((2 * 37.239 - 40) / 37.239**2, rel=1e-4)


@pytest.mark.parametrize("sample_count", [1, 2, 159, 160, 321, 480, 7777, 20_479, 20_480])
def test_pool_matches_reference_on_the_unpadded_clip(backbone, tensors, sample_count):
    waveform = make_noise(sample_count)
    expected = pool_layers(run_reference_encoder(tensors, waveform), "mean_std")
    actual = backbone.pool([waveform[:, None]], "mean_std")
    assert_layers_close(actual, expected, relative_tolerance=1e-3)


def test_pool_uses_overlapping_windows_for_a_long_clip(backbone, tensors):
    waveform = make_noise(31 * 16_000)
    first_window = run_reference_encoder(tensors, waveform[:480_000])
    last_window = run_reference_encoder(tensors, waveform[464_000:])
    layers = {name: np.vstack([first_window[name], last_window[name][50:]]) for name in last_window}
    actual = backbone.pool(np.array_split(waveform[:, None], 9), "mean_std")
    assert_layers_close(actual, pool_layers(layers, "mean_std"))


def test_saved_weights_load_without_files_and_pool_silence(backbone):
    reloaded_backbone = load_backbone(make_backbone_config("whisper", "missing"), backbone.weights)
    layers = reloaded_backbone.pool([np.zeros((8000, 2), np.float32)], "mean_std")
    assert reloaded_backbone.identity == backbone.identity
    assert reloaded_backbone.taps == {"embedding": WIDTH, "layer1": WIDTH, "layer2": WIDTH}
    assert np.isfinite(list(layers.values())).all()


def test_pretrained_outputs_match_transformers(real_data):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    try:
        directory = hub_checkpoints.download_whisper("whisper-tiny")
    except UserError as error:
        pytest.skip(str(error))
    paths = sorted(real_data.glob("esc10/*/*.ogg"))[::55]
    waveform = np.concatenate([soundfile.read(path, dtype="float32")[0] for path in paths])
    waveform = soxr.resample(waveform, 44_100, 16_000)[:480_000]
    extractor = transformers.WhisperFeatureExtractor()
    inputs = extractor(waveform, sampling_rate=16_000, return_tensors="pt")
    with torch.inference_mode():
        encoder = transformers.WhisperModel.from_pretrained(directory).encoder
        states = encoder(inputs.input_features, output_hidden_states=True).hidden_states
    actual = jax.jit(whisper.WhisperEncoder().apply)(
        hub_checkpoints.read_whisper(directory), waveform
    )
    names = whisper.get_layer_names(4)
    expected = {name: state[0].numpy() for name, state in zip(names, states, strict=True)}
    assert_layers_close(actual, expected, relative_tolerance=2e-4)
