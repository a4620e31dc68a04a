"""Generates coloured noise, and writes it in several formats and sample rates."""

import av
import numpy as np
import soundfile
import soxr

RATE_HZ = 16_000
CODECS = {".mp3": "libmp3lame", ".m4a": "aac", ".aac": "aac", ".opus": "libopus"}


def generate_noise(seed, duration_s=1.0, response_seed=None):
    """Returns stationary noise. Clips with one `response_seed` share a frequency response."""
    sample_count = round(duration_s * RATE_HZ)
    spectrum = np.fft.rfft(np.random.default_rng([0, seed]).normal(size=sample_count))
    knots = np.random.default_rng([1, seed if response_seed is None else response_seed]).normal(
        size=24
    )
    gains = np.exp(np.interp(np.linspace(0, 23, len(spectrum)), np.arange(24), knots))
    waveform = np.fft.irfft(spectrum * gains, sample_count)
    return 0.06 * waveform / waveform.std()


def write_audio(path, waveform, rate_hz=RATE_HZ, channel_count=1):
    """Writes MP3 and ADTS AAC without the metadata that lets a decoder remove their delay."""
    path.parent.mkdir(parents=True, exist_ok=True)
    waveform = waveform if rate_hz == RATE_HZ else soxr.resample(waveform, RATE_HZ, rate_hz)
    planar_samples = np.tile(waveform, (channel_count, 1)).astype(np.float32)
    if path.suffix not in CODECS:
        soundfile.write(path, planar_samples.T, rate_hz)
        return path
    layout = ("mono", "stereo")[channel_count - 1]
    with av.open(path, "w", options={"write_xing": "0"} if path.suffix == ".mp3" else {}) as file:
        stream = file.add_stream(CODECS[path.suffix], rate=rate_hz, layout=layout)
        frame = av.AudioFrame.from_ndarray(planar_samples, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate_hz, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path
