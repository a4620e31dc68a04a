import tracemalloc

import jax
import numpy as np
import pytest
import soundfile

from asc_jax.backbones import batching, load_backbone, soundnet
from asc_jax.errors import UserError
from asc_jax.models.soundnet import OUTPUT_WIDTHS, SHORTEST, STRIDE, SoundNet, count_output_steps
from asc_jax.threads import map_with_prefetch
from tests.backbones.reference import (
    assert_layers_close,
    make_backbone_config,
    make_noise,
    make_soundnet_weights,
    pool_layers,
    run_soundnet,
)

MIN_BUCKET_SIZE = soundnet.BUCKET_SIZES[0]


@pytest.fixture(scope="module")
def backbone():
    return load_backbone(make_backbone_config("soundnet", "missing.npy"), make_soundnet_weights())


@pytest.mark.parametrize("pooling", ["sum", "max"])
def test_pretrained_outputs_match_stored_reference(real_data, soundnet_weights, pooling):
    reference = np.load(real_data / "reference/soundnet_taps.npz")
    backbone = load_backbone(make_backbone_config("soundnet", soundnet_weights))
    for index, filename in enumerate(reference["filename"]):
        waveform, _ = soundfile.read(real_data / filename, dtype="float32", always_2d=True)
        expected = {name: reference[f"{pooling}/{name}"][index] for name in OUTPUT_WIDTHS}
        assert_layers_close(backbone.pool([waveform], pooling), expected)
        step_counts = {name: reference[f"steps/{name}"][index] for name in OUTPUT_WIDTHS}
        assert count_output_steps(len(waveform)) == step_counts


def test_output_sizes_match_the_paper_for_30_seconds():
    step_counts = count_output_steps(1_323_000)
    conv_step_counts = [step_counts[f"conv{number}"] for number in range(2, 8)]
    assert conv_step_counts == [41_344, 2585, 1293, 647, 81, 41]
    assert count_output_steps(SHORTEST)["pool5"] == 1
    assert count_output_steps(SHORTEST - 1)["pool5"] == 0
    assert list(OUTPUT_WIDTHS) == list(run_soundnet(make_soundnet_weights(), make_noise(SHORTEST)))


@pytest.mark.parametrize("pooling", ["sum", "max"])
def test_pool_matches_reference_at_boundary_and_odd_lengths(backbone, pooling):
    lengths = [1, 2, 777, SHORTEST - 1, SHORTEST, SHORTEST + 1, 32_767, 32_769]
    lengths += [MIN_BUCKET_SIZE - 1, MIN_BUCKET_SIZE]
    for length in [*lengths, *np.random.default_rng(0).integers(SHORTEST, MIN_BUCKET_SIZE, 15) | 1]:
        waveform = make_noise(length)
        layers = run_soundnet(backbone.weights, np.resize(waveform, max(length, SHORTEST)))
        actual = backbone.pool([waveform[:, None]], pooling)
        assert_layers_close(actual, pool_layers(layers, pooling))


def test_outputs_are_invariant_to_padding_and_vmap(backbone):
    lengths = np.array([SHORTEST, 12_345, 20_478])
    waveforms = np.full((3, 20_478), np.nan, np.float32)
    for index, length in enumerate(lengths):
        waveforms[index, :length] = make_noise(length)
    apply_model = jax.jit(jax.vmap(SoundNet(tile_columns=5).apply, (None, 0, 0)))
    outputs = jax.device_get(apply_model(backbone.weights, waveforms, lengths))
    for index, length in enumerate(lengths):
        expected = {
            name: np.pad(values, ((0, outputs[name].shape[1] - len(values)), (0, 0)))
            for name, values in run_soundnet(backbone.weights, waveforms[index, :length]).items()
        }
        assert_layers_close({name: outputs[name][index] for name in OUTPUT_WIDTHS}, expected)


def test_windowed_pooling_matches_reference_on_the_complete_clip(backbone, monkeypatch):
    size = soundnet.BUCKET_SIZES[1]
    monkeypatch.setattr(soundnet, "BUCKET_SIZES", (size,))
    monkeypatch.setattr(soundnet, "HOP_SAMPLES", STRIDE)
    for length in (size, size + 1, size + STRIDE, 250_001):
        waveform = make_noise(length) * np.linspace(0.1, 2, length, dtype=np.float32)
        blocks = np.array_split(np.stack([waveform * 0.5, waveform * 1.5], axis=1), 7)
        expected = pool_layers(run_soundnet(backbone.weights, waveform), "mean_std")
        assert_layers_close(backbone.pool(blocks, "mean_std"), expected)


def test_split_windows_covers_one_hour_exactly_in_bounded_memory():
    block, sample_count, window_sizes = np.zeros((44_100, 2), np.float32), 0, set()
    tracemalloc.start()
    for window, (length, start, stop) in soundnet.split_windows(block for _ in range(3600)):
        assert stop + 4096 <= length or stop > len(window)
        sample_count += int(min(length, stop) - start)
        window_sizes.add(len(window))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sample_count == 3600 * 44_100
    assert window_sizes <= set(soundnet.BUCKET_SIZES)
    assert peak_bytes < 50e6


def test_pool_is_thread_safe_and_compiles_once_per_bucket(backbone):
    clips = [make_noise(length)[:, None] for length in range(5000, MIN_BUCKET_SIZE, 4001)]
    serial_results = [backbone.pool([clips[0]], "sum")]
    compilation_count = batching.run_step._cache_size()
    serial_results += [backbone.pool([clip], "sum") for clip in clips[1:]]
    threaded_results = map_with_prefetch(lambda clip: backbone.pool([clip], "sum"), clips)
    for actual, expected in zip(threaded_results, serial_results, strict=True):
        assert_layers_close(actual, expected, relative_tolerance=0)
    assert batching.run_step._cache_size() == compilation_count


def test_gradient_matches_finite_differences_of_reference(backbone):
    waveforms = np.stack([make_noise(9001), make_noise(9001, seed=1)])
    rng = np.random.default_rng(0)
    readout = rng.normal(size=(2, 1024))

    def compute_loss(params):
        variables = backbone.weights | {"params": params}
        return (SoundNet(4).apply(variables, waveforms, method="mean_conv7") * readout).sum()

    def compute_reference_loss(params):
        variables = backbone.weights | {"params": params}
        means = [run_soundnet(variables, waveform)["conv7"].mean(0) for waveform in waveforms]
        return (np.stack(means) * readout).sum()

    params = backbone.weights["params"]
    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(params)
    expected_loss = compute_reference_loss(params)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    for path in ("conv1/kernel", "conv1/beta", "conv2/kernel", "conv5/gamma"):
        layer, key = path.split("/")
        perturbation = 1e-8 * rng.normal(size=params[layer][key].shape)
        new_params = params | {layer: params[layer] | {key: params[layer][key] + perturbation}}
        difference = (np.asarray(gradient[layer][key]) * perturbation).sum()
        expected_difference = compute_reference_loss(new_params) - expected_loss
        assert difference == pytest.approx(expected_difference, rel=1e-2)


def test_random_weights_add_a_notice_and_are_not_a_fallback(backbone):
    config = make_backbone_config("soundnet", "random")
    random_backbone = load_backbone(config)
    reloaded_backbone = load_backbone(config, random_backbone.weights)
    assert "random weights" in random_backbone.notices[0]
    assert reloaded_backbone.notices == random_backbone.notices
    assert reloaded_backbone.identity == random_backbone.identity
    assert not backbone.notices
    assert backbone.identity != random_backbone.identity
    with pytest.raises(UserError, match=r"github\.com/pseeth.*--config\.backbone\.weights"):
        load_backbone(make_backbone_config("soundnet", "missing.npy"))
