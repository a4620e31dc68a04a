import re

import huggingface_hub
import jax
import kaldi_native_fbank
import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

import asc_jax
from asc_jax import devices, experiment
from asc_jax.backbones import batching, load_backbone, pretrained
from asc_jax.errors import UserError
from asc_jax.features import spectral
from asc_jax.models import Ast
from asc_jax.storage import hub_checkpoints, weights
from tests.backbones import ast_checkpoint
from tests.backbones.ast_checkpoint import (
    PREFIX,
    ROW_COUNT,
    SAMPLE_COUNTS,
    WIDTH,
    generate_tensors,
    generate_waveform,
    write_checkpoint,
)
from tests.backbones.reference import assert_layers_close, make_backbone_config, pool_layers
from tests.runs import harness


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("ast"))


@pytest.fixture(scope="module")
def backbone(checkpoint_directory):
    return load_backbone(make_backbone_config("ast", checkpoint_directory))


def read_reference(case):
    with np.load(ast_checkpoint.REFERENCE_PATH) as arrays:
        return {key.removeprefix(f"{case}/"): arrays[key] for key in arrays if case in key}


def to_time_steps(outputs, column_count):
    """Averages the first `column_count` columns of patches over frequency."""
    return {
        name: values[2:].reshape(ROW_COUNT, -1, WIDTH).mean(0)[:column_count]
        if values.ndim == 2
        else np.tile(values, (column_count, 1))
        for name, values in outputs.items()
        if name != "log_mel"
    }


@pytest.mark.parametrize("case", SAMPLE_COUNTS)
def test_front_end_and_outputs_match_transformers(checkpoint_directory, case):
    module, variables = pretrained("ast", checkpoint_directory)
    waveform, expected = generate_waveform(SAMPLE_COUNTS[case]), read_reference(case)
    actual = jax.jit(module.apply)(variables, waveform)
    actual["log_mel"] = jax.jit(module.compute_log_mel)(waveform)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-4, err_msg=name)


def test_default_front_end_matches_kaldi():
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type = 0, "hanning"
    options.mel_opts.num_bins = 128
    filter_bank, waveform = kaldi_native_fbank.OnlineFbank(options), generate_waveform(7000)
    filter_bank.accept_waveform(16_000, waveform)
    expected = np.zeros((1024, 128))
    expected[:42] = [filter_bank.get_frame(index) for index in range(filter_bank.num_frames_ready)]
    actual = jax.jit(Ast().compute_log_mel)(waveform)
    np.testing.assert_allclose(actual, (expected + 4.2677393) / (2 * 4.5689974), atol=2e-4)


def test_front_end_is_precise_in_the_weak_bands_of_a_loud_tone():
    waveform = (0.9 * np.sin(1.1 * np.arange(10_480))).astype(np.float32)
    frames = sliding_window_view(waveform.astype(np.float64), 400)[::160]
    frames = signal.lfilter([1, -0.97], 1, frames - frames.mean(axis=1, keepdims=True))
    power = np.abs(np.fft.rfft(frames * signal.windows.hann(400), 512)) ** 2
    energies = power @ spectral.make_mel_filters(257, band_count=128, rate_hz=16_000)
    module = Ast(frame_count=64, log_mel_mean=0, log_mel_std=0.5)
    actual = jax.jit(module.compute_log_mel)(waveform)
    np.testing.assert_allclose(actual, np.log(energies.clip(2.0**-23)), rtol=0, atol=3e-4)


def test_default_module_has_the_published_parameter_count():
    variables = jax.eval_shape(Ast().init, jax.random.key(0), np.zeros(400, np.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) == 86_594_063


@pytest.mark.parametrize("pooling", ["sum", "max", "mean_std"])
def test_pool_excludes_the_padding(backbone, pooling):
    waveform = generate_waveform(SAMPLE_COUNTS["short"])  # 42 frames, and so 3 complete columns
    expected = pool_layers(to_time_steps(read_reference("short"), 3), pooling)
    assert_layers_close(backbone.pool([waveform[:, None]], pooling), expected)


def test_pool_merges_the_windows_of_a_long_clip(backbone):
    long_waveform, short_waveform = map(generate_waveform, (12_000, 7000))
    # The second window starts 240 samples before the first ends.
    short_waveform = np.concatenate([long_waveform[10_240:10_480], short_waveform])
    waveform = np.concatenate([long_waveform[:10_240], short_waveform])[:, None]
    first_window = to_time_steps(read_reference("long"), 5)
    outputs = jax.jit(backbone.module.apply)(backbone.variables, short_waveform)
    last_window = to_time_steps(outputs, 3)
    layers = {name: np.vstack([first_window[name], last_window[name]]) for name in last_window}
    expected = pool_layers(layers, "mean_std")
    assert_layers_close(backbone.pool(np.array_split(waveform, 7), "mean_std"), expected)


@pytest.mark.parametrize("sample_count", [1, 399, 10_481])
def test_pool_is_finite_for_silence_of_any_length(backbone, sample_count):
    layers = backbone.pool([np.zeros((sample_count, 2), np.float32)], "mean_std")
    assert np.isfinite(np.concatenate(list(layers.values()))).all()


def test_frame_count_selects_the_central_position_embeddings(backbone):
    config = make_backbone_config("ast", "deleted")
    config.frame_count = ast_checkpoint.CROPPED_FRAME_COUNT
    cropped_backbone = load_backbone(config, backbone.weights)
    waveform, expected = generate_waveform(SAMPLE_COUNTS["short"]), read_reference("cropped")
    del expected["log_mel"]
    apply_module = jax.jit(cropped_backbone.module.clone(remat=True).apply)
    assert_layers_close(apply_module(backbone.variables, waveform), expected)
    assert cropped_backbone.identity != backbone.identity
    config.frame_count = 65
    with pytest.raises(UserError, match="frame_count is 65; it must be from 16 to 64"):
        load_backbone(config, backbone.weights)


def test_batch_size_allows_for_the_padding(backbone, monkeypatch):
    byte_counts = []
    monkeypatch.setattr(devices, "get_batch_size", lambda size: byte_counts.append(size) or 2)
    for sample_count in (400, 10_480):
        batching.Batches(2).add(backbone.make_step(print), print, np.zeros(sample_count))
    assert byte_counts[0] == byte_counts[1]


def test_transformers_5_names_give_the_same_weights(backbone, tmp_path):
    def rename_tensor(name):
        name = re.sub(r"attention\.attention\.(.)\w+", r"attention.\1_proj", name)
        name = name.replace("attention.output.dense", "attention.o_proj")
        name = name.replace("intermediate.dense", "mlp.fc1").replace("output.dense", "mlp.fc2")
        return name.replace("encoder.layer.", "layers.")

    tensors = {rename_tensor(name): tensor for name, tensor in generate_tensors().items()}
    checkpoint = hub_checkpoints.read_ast(write_checkpoint(tmp_path, tensors))
    assert weights.hash_tree(checkpoint) == weights.hash_tree(backbone.weights)


def test_bfloat16_encoder_loads_without_classifier_biases_or_preprocessor(tmp_path, caplog):
    tensors = {
        name.removeprefix(PREFIX): tensor.astype(ml_dtypes.bfloat16)
        for name, tensor in generate_tensors().items()
        if not re.search(r"classifier|(query|key|value)\.bias", name)
    }
    write_checkpoint(tmp_path, tensors, qkv_bias=False)
    (tmp_path / "preprocessor_config.json").unlink()
    backbone = load_backbone(make_backbone_config("ast", tmp_path))
    assert list(backbone.taps) == ["embedding", "layer1", "layer2", "pooled"]
    assert backbone.module.log_mel_mean == -4.2677393 and "AudioSet's mean" in caplog.text
    params = backbone.variables["params"]
    assert not params["layer1"]["attention"]["value"]["bias"].any()
    np.testing.assert_array_equal(params["final_norm"]["scale"], tensors["layernorm.weight"])


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"model_type": "whisper"}, "model_type is 'whisper'"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"time_stride": 0}, "must be positive"),
        ({"max_length": 128}, r"shape \(1, 52, 16\), expected \(1, 122, 16\)"),
        ({"num_hidden_layers": 3}, r"encoder\.layer\.2"),
    ],
)
def test_read_ast_rejects_an_inconsistent_checkpoint(tmp_path, overrides, message):
    with pytest.raises(UserError, match=f"does not contain an AST model.*{message}"):
        hub_checkpoints.read_ast(write_checkpoint(tmp_path, **overrides))


def test_read_ast_downloads_a_hub_name(backbone, checkpoint_directory, tmp_path, monkeypatch):
    def download_file(repository, filename):
        if repository != "MIT/ast-finetuned-audioset-10-10-0.4593":
            raise ConnectionError
        return str(checkpoint_directory / filename)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert load_backbone(asc_jax.get_config("ast").backbone).identity == backbone.identity
    assert backbone.class_names == ast_checkpoint.CLASS_NAMES
    assert harness.run_command("download", "ast") == 0
    with pytest.raises(UserError, match="hf download owner/missing"):
        hub_checkpoints.read_ast("owner/missing")
    for source in (tmp_path / "missing", checkpoint_directory / "model.safetensors"):
        with pytest.raises(UserError, match=r"config\.backbone\.weights is .* a directory"):
            hub_checkpoints.read_ast(source)


def test_ast_config_trains_and_counts_its_parameters(checkpoint_directory, tmp_path):
    table_path = harness.write_dataset(tmp_path / "clips", clips_per_class=6)
    overrides = {"backbone.weights": checkpoint_directory, "data.source": table_path}
    config = asc_jax.get_config("ast", overrides | {"scenes.views": 0, "data.folds": 1})
    with harness.skip_reporting():
        experiment.run(config, tmp_path / "run")
    filenames, labels, probabilities = harness.read_predictions(tmp_path / "run")
    assert labels == [harness.CLASSES[int(filename[6])] for filename in filenames]
    results = harness.read_results(tmp_path / "run")
    sounds = asc_jax.read_run(tmp_path / "run").folds[0].details["sounds"]
    assert all(scores and set(scores) < set(ast_checkpoint.CLASS_NAMES) for scores in sounds)
    model = asc_jax.load_model(tmp_path / "run")
    arrays = [*generate_tensors().values(), model.ensemble.saved_model.folds[1].arrays]
    assert results["complexity"]["parameters"] == sum(map(np.size, jax.tree.leaves(arrays)))
    waveform, _ = asc_jax.load_audio(table_path.parent / filenames[0], rate_hz=model.rate_hz)
    np.testing.assert_allclose(jax.jit(model.apply)(waveform), probabilities[0], atol=1e-3)
