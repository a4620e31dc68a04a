"""Level normalisation, which makes features invariant to the recording gain."""

from asc_jax.arrays import Array, compute_detached_max, get_namespace

USUAL = 0.05
"""The default target root mean square, -26 dBFS. The name is part of the released API."""
MIN_RMS = 2.0**-15
"""One 16-bit step. It bounds the gain, since a quieter waveform is mostly quantisation noise."""


def levelled(wave: Array, *, rms: float = USUAL) -> Array:
    """Removes a waveform's DC offset and normalises its root mean square.

    Samples that are exactly 0 are excluded from the measurement, so zero padding does not increase
    the gain.

    Args:
      wave: A waveform of any shape.
      rms: The target root mean square. The default is 0.05, or -26 dBFS.

    Returns:
      The normalised waveform, with the shape and array type (NumPy or JAX) of `wave`.
    """
    xp = get_namespace(wave)
    samples, is_nonzero = wave - wave.mean(), wave != 0
    power = xp.square(samples * is_nonzero).sum() / xp.maximum(is_nonzero.sum(dtype=wave.dtype), 1)
    return samples * (rms / xp.sqrt(xp.maximum(power, MIN_RMS**2)))


def levelled_frames(log_power: Array, *, where: Array | None = None) -> Array:
    """Normalises the level of a log mel spectrogram.

    A floor 70 dB below the mean power is added first, so digital silence is also gain-invariant.

    Args:
      log_power: Log mel energies, `[..., frames, bands]`.
      where: True for the frames that the means are taken over, `[frames, 1]`. By default, all.

    Returns:
      Log mel energies with a mean of 0 over frames and bands, in the shape of `log_power`.
    """
    options = {"axis": (-2, -1), "keepdims": True} | ({} if where is None else {"where": where})
    xp, maximum = get_namespace(log_power), compute_detached_max(log_power)
    power = xp.exp(log_power - compute_detached_max(maximum[..., 0])[..., None])
    log_power = xp.log(power + 1e-7 * power.mean(**options))
    return log_power - log_power.mean(**options)
