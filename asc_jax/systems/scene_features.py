"""The features of the `scenes` system for one segment: backbone layer outputs and texture.

The names of the groups and layers order the columns of saved OOD detectors, so they must not
change.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.backbones import Backbone
from asc_jax.backbones.batching import Step
from asc_jax.backbones.segments import LayerPooling, SegmentFunction, make_pooling_function
from asc_jax.backbones.yamnet import YamnetBackbone
from asc_jax.data.audio.windows import to_mono
from asc_jax.features import bass, level, spectral, texture
from asc_jax.models import yamnet
from asc_jax.storage.files import Tree

AUDIOSET_LOGITS = "plain logits"
"""The layer with YAMNet's logits for the AudioSet classes."""

_YAMNET_RATE_HZ = 2 * yamnet.RATE_HZ
_REFERENCE_MEL_MAGNITUDE = 0.3  # the centre of the range on which YAMNet was trained
# The YAMNet blocks to pool for each spectrogram. Adjacent blocks are largely redundant.
_BLOCK_NUMBERS = {
    "plain": (4, 6, 8, 10),  # YAMNet's standard input
    "whitened": (5, 7, 9, 11),  # divided by the mean spectrum, and so by the frequency response
    # The complete segment and bandwidth in one patch, which smooths noise and reveals weak sounds.
    "slow": (5, 7, 9),
    "slow whitened": (5, 7, 9),
}
# The bass spectrograms do the same for the lowest few hundred hertz, in narrow bands.
_BASS_BLOCK_NUMBERS, _BASS_REGION_COUNT = (3, 5), 4
_BLOCK_COUNTS = {name: max(numbers) for name, numbers in _BLOCK_NUMBERS.items()} | {
    "plain": len(yamnet.BLOCKS),
    "bass": max(_BASS_BLOCK_NUMBERS),
}


class LayerGroup(NamedTuple):
    """Layers that share one weight in the classifier."""

    weight: float
    widths: Mapping[str, int]


class Layer(NamedTuple):
    columns: slice  # of the feature vector
    variance_fraction: float  # of the scaled feature vector


class SegmentFeatures(NamedTuple):
    """A function of one segment, with the layout and storage type of its output."""

    function: SegmentFunction
    layers: dict[str, Layer]
    rate_hz: int
    dtype: type[np.floating]
    layer_pooling: LayerPooling | None = None


def define_backbone_features(backbone: Backbone, name: str, keep_level: bool) -> SegmentFeatures:
    """Uses the mean and standard deviation of every layer of any backbone, and texture."""
    widths = {layer: 2 * map_count for layer, map_count in backbone.taps.items()}
    layers = _assign_columns({name: LayerGroup(2, widths), **_get_texture_groups(keep_level)})
    texture_step = Step(_extract_texture, 64, (backbone.rate_hz, keep_level))
    texture_function = SegmentFunction.from_step(texture_step).prepend_transform(to_mono)
    pooling_function = make_pooling_function(backbone, name, "mean_std", keep_level=False)
    function = pooling_function.concatenate_outputs(texture_function)
    texture_width = max(layer.columns.stop for layer in layers.values()) - sum(widths.values())
    pooling = LayerPooling(backbone, name, "mean_std", False, (texture_function, texture_width))
    return SegmentFeatures(function, layers, backbone.rate_hz, np.float32, pooling)


def define_yamnet_features(
    backbone: YamnetBackbone,
    keep_level: bool,
    *,
    omitted_spectrograms: tuple[str, ...] = (),
    append_scores: bool = False,
) -> SegmentFeatures:
    """Uses YAMNet's layers for several spectrograms of a segment, and texture."""
    # With `append_scores`, the mean AudioSet scores follow the last layer's columns.
    map_counts = yamnet.OUTPUT_WIDTHS
    widths = {
        spectrogram: {f"block{number}": 2 * map_counts[f"block{number}"] for number in numbers}
        for spectrogram, numbers in _BLOCK_NUMBERS.items()
        if spectrogram not in omitted_spectrograms
    }
    widths["plain"] |= {name: map_counts[name] for name in ("block13", "logits")}
    groups = {name: LayerGroup(1, layer_widths) for name, layer_widths in widths.items()}
    bass_widths = {
        f"to {frequency_hz} Hz block{number}": _BASS_REGION_COUNT * map_counts[f"block{number}"]
        for number in _BASS_BLOCK_NUMBERS
        for frequency_hz in bass.MAX_FREQUENCIES_HZ
    }
    groups |= {"bass": LayerGroup(2, bass_widths)} | _get_texture_groups(keep_level)
    options = keep_level, tuple(widths), append_scores
    step = Step(_extract_yamnet_features, 128, options, backbone.device_variables)
    function = SegmentFunction.from_step(step, backbone.variables).prepend_transform(to_mono)
    # The values are near 1, so float16 suffices, and halves the cache.
    return SegmentFeatures(function, _assign_columns(groups), _YAMNET_RATE_HZ, np.float16)


def _get_texture_groups(keep_level: bool) -> dict[str, LayerGroup]:
    groups = {"texture": texture.OUTPUT_WIDTHS, "hum": bass.OUTPUT_WIDTHS}
    if keep_level:
        groups["absolute"] = {"level": texture.BAND_COUNT}
    return {name: LayerGroup(0.5, widths) for name, widths in groups.items()}


def _assign_columns(groups: Mapping[str, LayerGroup]) -> dict[str, Layer]:
    total_weight, layers, start = sum(group.weight for group in groups.values()), {}, 0
    for group_name, (weight, widths) in groups.items():
        variance_fraction = weight / total_weight / len(widths)
        for name, width in widths.items():
            layers[f"{group_name} {name}"] = Layer(slice(start, start + width), variance_fraction)
            start += width
    return layers


def _compute_texture(
    waveform: Array, power: Array, bass_spectrograms: Array, keep_level: bool
) -> list[Array]:
    outputs = texture.texture(power) | bass.hum(bass_spectrograms)
    vectors = [outputs[name] for name in (*texture.OUTPUT_WIDTHS, *bass.OUTPUT_WIDTHS)]
    if keep_level:
        band_levels = texture.compute_log_frames(power, len(power)).mean(axis=0)
        vectors.append(band_levels + jnp.log(waveform.var() + level.MIN_RMS**2))
    return vectors


def _compute_band_power(spectra: Array, window_function: np.ndarray, rate_hz: int) -> Array:
    return texture.band_power(spectra, rate_hz=rate_hz) / np.square(window_function).sum()


def _extract_texture(_weights: None, waveform: Array, rate_hz: int, keep_level: bool) -> Array:
    window_function = np.hanning(rate_hz // 40)
    fft_size = 1 << (len(window_function) - 1).bit_length()
    unit_waveform = level.levelled(waveform, rms=1)
    spectra = spectral.compute_stft_magnitudes(
        unit_waveform, window_function, hop=rate_hz // 100, fft_size=fft_size
    )
    power = _compute_band_power(spectra, window_function, rate_hz)
    bass_spectrograms = bass.pictures(unit_waveform, rate_hz=rate_hz)
    return jnp.concatenate(_compute_texture(waveform, power, bass_spectrograms, keep_level))


def _extract_yamnet_features(
    variables: Tree,
    waveform: Array,
    keep_level: bool,
    spectrogram_names: tuple[str, ...],
    append_scores: bool,
) -> Array:
    apply_yamnet: Any = functools.partial(yamnet.Yamnet().apply, variables)
    unit_waveform, rate_hz = level.levelled(waveform, rms=1), _YAMNET_RATE_HZ
    spectra = yamnet.compute_spectrogram(unit_waveform, rate_hz=rate_hz)
    power = _compute_band_power(spectra, yamnet.make_window_function(rate_hz), rate_hz)
    spectrograms = _make_spectrograms(functools.partial(apply_yamnet, method="mel"), spectra, power)
    spectrograms = {name: spectrograms[name] for name in spectrogram_names}
    bass_spectrograms = bass.pictures(unit_waveform, rate_hz=rate_hz)
    log_power = bass_spectrograms - bass_spectrograms.mean(axis=(1, 2), keepdims=True)
    outputs = _compute_spectrogram_layers(
        functools.partial(apply_yamnet, method="encode"),
        spectrograms | {"bass": jnp.exp(log_power / 2)},
    )
    vectors = []
    for name in spectrogram_names:
        layers = outputs[name]
        vectors += [_pool_deviations(layers[f"block{number}"]) for number in _BLOCK_NUMBERS[name]]
        if name == "plain":
            vectors.append(jnp.sqrt(layers["block13"].mean((0, 1, 2)) + 1e-6))
            vectors.append(layers["logits"].mean(0))
    vectors += [_pool_regions(outputs["bass"][f"block{number}"]) for number in _BASS_BLOCK_NUMBERS]
    vectors += _compute_texture(waveform, power, bass_spectrograms, keep_level)
    if append_scores:
        vectors.append(jax.nn.sigmoid(outputs["plain"]["logits"]).mean(0))
    return jnp.concatenate(vectors)


def _compute_spectrogram_layers(
    encode: Callable[[Array, list[int]], Tree], spectrograms: Mapping[str, Array]
) -> dict[str, Tree]:
    """Returns each spectrogram's layer outputs, up to its last pooled block, from one pass."""
    block_counts = [
        _BLOCK_COUNTS[name] for name, patches in spectrograms.items() for _ in range(len(patches))
    ]
    mel = _REFERENCE_MEL_MAGNITUDE * jnp.concatenate(list(spectrograms.values()))
    outputs, layers, end = encode(yamnet.to_log_mel(mel), block_counts), {}, 0
    for name, patches in spectrograms.items():
        rows = slice(end, end := end + len(patches))
        layers[name] = {key: output[rows] for key, output in outputs.items() if len(output) >= end}
    return layers


def _make_spectrograms(
    to_mel: Callable[[Array], Array], spectra: Array, power: Array
) -> dict[str, Array]:
    """Returns patches of mel magnitudes near 1, in the order of `_BLOCK_NUMBERS`."""
    spectra = spectra[:, : yamnet.FFT_SIZE // 2 + 1]
    mel, mean_spectrum = to_mel(spectra), spectra.mean(axis=0)
    whitened_spectra = spectra / (mean_spectrum + 1e-3 * mean_spectrum.mean() + 1e-6)
    whitened_mel = to_mel(whitened_spectra) / to_mel(jnp.ones_like(mean_spectrum))
    log_power = texture.compute_log_frames(power, yamnet.PATCH_FRAME_COUNT)
    return {
        # Energy below YAMNet's lowest band may dominate the level, so this is normalised again.
        "plain": yamnet.extract_patches(mel / (jnp.sqrt(mel + 1e-12).mean() ** 2 + 1e-4)),
        "whitened": yamnet.extract_patches(whitened_mel),
        "slow": jnp.exp((log_power - log_power.mean()) / 2)[None],
        # Power instead of magnitude doubles the contrast.
        "slow whitened": jnp.exp(log_power - log_power.mean(axis=0))[None],
    }


def _pool_deviations(output: Array) -> Array:
    """Returns the square root of each map's temporal standard deviation, per half of the bands."""
    steps = output.reshape(-1, *output.shape[2:])
    deviation = jnp.sqrt(jnp.square(steps - steps.mean(axis=0)).mean(axis=0) + 1e-10)
    return jnp.sqrt(deviation.reshape(2, -1, output.shape[-1]).mean(axis=1)).reshape(-1)


def _pool_regions(output: Array) -> Array:
    """Returns the square root of each map's mean, per patch and quarter of the bands."""
    regions = output.mean(axis=1).reshape(len(output), _BASS_REGION_COUNT, -1, output.shape[-1])
    return jnp.sqrt(regions.mean(axis=2) + 1e-6).reshape(-1)
