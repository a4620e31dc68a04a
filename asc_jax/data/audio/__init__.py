"""Audio decoding, resampling and windowing."""

from asc_jax.data.audio.reading import read_blocks
from asc_jax.data.audio.start_times import read_start_time

__all__ = ["read_blocks", "read_start_time"]
