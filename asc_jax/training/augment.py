"""Augmentations of log mel spectrograms, as pure JAX for use inside a training step.

A batch is `[batch, frames, bands]`, in natural logarithms of power. Each example gets independent
random numbers. Augmentations that mix pair each example with the preceding one in the batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from asc_jax.features import microphones, spectral


def crop(key: Array, frames: Array, starts: Array, lengths: Array, *, size: int) -> Array:
    """Crops one random window from each clip.

    Args:
      key: A PRNG key.
      frames: The concatenated frames of all clips, `[total_frames, bands]`.
      starts: The index in `frames` of each clip's first frame, `[clips]`.
      lengths: Each clip's frame count, `[clips]`, at least `size`.
      size: The window's frame count.

    Returns:
      The windows, `[clips, size, bands]`.
    """
    offsets = starts + jax.random.randint(key, starts.shape, 0, lengths - size + 1)
    return jax.vmap(lambda offset: jax.lax.dynamic_slice_in_dim(frames, offset, size))(offsets)


def mixup(key: Array, batch: Array, targets: Array, *, alpha: float) -> tuple[Array, Array]:
    """Applies mixup (Zhang et al. 2018): interpolates pairs of examples and their targets.

    Args:
      key: A PRNG key.
      batch: Log mel spectrograms, `[batch, frames, bands]`.
      targets: Class probabilities, `[batch, classes]`.
      alpha: The mixing weights follow Beta(`alpha`, `alpha`). Each example keeps the larger weight.

    Returns:
      The mixed batch and targets, with their shapes unchanged.
    """
    weights = jax.random.beta(key, alpha, alpha, (len(batch),))
    weights = jnp.maximum(weights, 1 - weights)
    return _mix_pairs(batch, weights[:, None, None]), _mix_pairs(targets, weights[:, None])


def mask(key: Array, batch: Array, *, axis: int, widest: int) -> Array:
    """Applies a SpecAugment time or frequency mask (Park et al. 2019) to each example.

    Args:
      key: A PRNG key.
      batch: Log mel spectrograms, `[batch, frames, bands]`.
      axis: 1 masks consecutive frames, and 2 consecutive bands.
      widest: The maximum mask width. Widths are uniform from 0 to this value.

    Returns:
      The batch, with masked values replaced by their example's mean.
    """
    (width_key, start_key), size = jax.random.split(key), batch.shape[axis]
    widths = jax.random.randint(width_key, (len(batch), 1), 0, min(widest, size) + 1)
    starts = jax.random.randint(start_key, widths.shape, 0, size - widths + 1)
    is_masked = (np.arange(size) >= starts) & (np.arange(size) < starts + widths)
    return jnp.where(jnp.expand_dims(is_masked, 3 - axis), batch.mean((1, 2), keepdims=True), batch)


def freq_mixstyle(key: Array, batch: Array, *, share: float, alpha: float = 0.3) -> Array:
    """Applies Freq-MixStyle (Kim et al. 2022; Schmid et al. 2022).

    Each band's mean and standard deviation over time, which encode much of a recording device's
    frequency response, are interpolated with those of another example.

    Args:
      key: A PRNG key.
      batch: Log mel spectrograms, `[batch, frames, bands]`.
      share: The probability that an example is augmented.
      alpha: The mixing weights follow Beta(`alpha`, `alpha`).

    Returns:
      The augmented batch, `[batch, frames, bands]`.
    """
    weight_key, selection_key = jax.random.split(key)
    weights = jax.random.beta(weight_key, alpha, alpha, (len(batch), 1, 1))
    mean = batch.mean(axis=1, keepdims=True)
    std = jnp.sqrt(jnp.square(batch - mean).mean(axis=1, keepdims=True) + 1e-6)
    mixed_batch = (batch - mean) * (_mix_pairs(std, weights) / std) + _mix_pairs(mean, weights)
    return jnp.where(jax.random.bernoulli(selection_key, share, weights.shape), mixed_batch, batch)


def through_microphones(key: Array, batch: Array, curves: ArrayLike, *, share: float) -> Array:
    """Simulates other microphones by adding a random log frequency response to each example.

    Args:
      key: A PRNG key.
      batch: Log mel spectrograms, `[batch, frames, bands]`.
      curves: Log frequency responses from `microphone_curves`, `[microphones, bands]`.
      share: The probability that an example is augmented.

    Returns:
      The augmented batch, `[batch, frames, bands]`.
    """
    response_key, selection_key = jax.random.split(key)
    responses = jax.random.choice(response_key, jnp.asarray(curves), (len(batch), 1))
    return batch + responses * jax.random.bernoulli(selection_key, share, (len(batch), 1, 1))


def microphone_curves(
    rng: np.random.Generator, count: int, *, rate_hz: int, bands: int
) -> np.ndarray:
    """Generates the frequency responses of random microphones, in the log mel domain.

    Args:
      rng: The random number generator.
      count: The number of microphones.
      rate_hz: The sample rate of the audio.
      bands: The number of mel bands.

    Returns:
      The offset that each microphone adds to `spectral.log_mel`'s output, `[count, bands]`.
    """
    responses = [
        microphones.impulse_response(microphones.generate(rng), rate_hz=rate_hz)
        for _ in range(count)
    ]
    power = np.abs(np.fft.rfft(responses, 2 * len(responses[0]))) ** 2
    filters = spectral.make_mel_filters(power.shape[1], band_count=bands, rate_hz=rate_hz) + 1e-12
    return np.log(power @ filters / filters.sum(axis=0)).astype(np.float32)


def augment_batch(
    options: Any, key: Array, batch: Array, targets: Array, responses: Array | None = None
) -> tuple[Array, Array]:
    """Applies the `schema.Augmentation` in `options`, with microphones only given `responses`."""
    mixup_key, mixstyle_key, microphone_key, frames_key, bands_key = jax.random.split(key, 5)
    if options.mixup:
        batch, targets = mixup(mixup_key, batch, targets, alpha=options.mixup)
    if options.freq_mixstyle:
        batch = freq_mixstyle(mixstyle_key, batch, share=options.freq_mixstyle)
    if options.microphones and responses is not None:
        batch = through_microphones(microphone_key, batch, responses, share=options.microphones)
    if options.mask_frames:
        batch = mask(frames_key, batch, axis=1, widest=options.mask_frames)
    if options.mask_bands:
        batch = mask(bands_key, batch, axis=2, widest=options.mask_bands)
    return batch, targets


def _mix_pairs(values: Array, weights: Array) -> Array:
    return weights * values + (1 - weights) * jnp.roll(values, 1, axis=0)
