"""Encodes test audio in memory, in many formats."""

import io

import av
import numpy as np
import soundfile

from asc_jax.data.audio.reading import read_blocks
from tests.data.layouts import generate_tone

RATE_HZ = 16000
STEREO_WAVEFORM = generate_tone(0, 0, RATE_HZ, channel_count=2, duration_s=2)


def read_samples(source, rate_hz=RATE_HZ, **options):
    return np.concatenate(list(read_blocks(source, rate_hz=rate_hz, **options)))


def encode_audio(
    samples=STEREO_WAVEFORM, file_format="WAV", subtype=None, rate_hz=RATE_HZ, endian=None
):
    file = io.BytesIO()
    soundfile.write(file, samples, rate_hz, subtype, endian, file_format)
    return file.getvalue()


class UnseekableBuffer(io.BytesIO):
    def seekable(self):
        return False


def mux_audio(
    samples, container, codec, rate_hz=RATE_HZ, *, include_video=False, is_streamed=False, **options
):
    """Encodes `[samples, channels]` with FFmpeg. `include_video` adds a longer video track."""
    file = UnseekableBuffer() if is_streamed else io.BytesIO()
    layout = ("mono", "stereo")[samples.shape[1] - 1]
    with av.open(file, "w", container, container_options=options) as output:
        video_stream = output.add_stream("mpeg4", 5, width=32, height=32) if include_video else None
        audio_stream = output.add_stream(codec, rate_hz, layout=layout) if codec else None
        if codec == "wavpack":  # its default format has 8 bits
            audio_stream.cctx.format = "s16p"
        for index in range(5 * (len(samples) // rate_hz + 1) if include_video else 0):
            image = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            image.pts = index
            output.mux(video_stream.encode(image))
        if audio_stream:
            frame = av.AudioFrame.from_ndarray(np.float32(samples).reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate_hz, 0
            output.mux(audio_stream.encode(frame) + audio_stream.encode())
        if include_video:
            output.mux(video_stream.encode())
    return file.getvalue()


def mux_with_gaps(
    waveform, container, codec, shifts_s, *, rate_hz=RATE_HZ, video_s=0, origin_s=0, **options
):
    """Encodes mono `waveform`, and shifts its packets' timestamps without changing their bytes."""
    # `shifts_s` maps a time in `waveform` to the shift of all later packets, or is a function of
    # that time. A video track of `video_s` seconds starts at `origin_s`, as does unshifted audio.
    file, packets = io.BytesIO(), []
    with av.open(file, "w", container, container_options=options) as output:
        video_codec = {"webm": "libvpx", "ogg": "libvpx", "flv": "flv"}.get(container, "mpeg4")
        video_stream = output.add_stream(video_codec, 25, width=32, height=32) if video_s else None
        audio_stream = output.add_stream(codec, rate_hz, layout="mono")
        for index in range(25 * video_s):
            image = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            image.pts = index + 25 * origin_s
            packets += video_stream.encode(image)
        packets += video_stream.encode() if video_stream else []
        frame = av.AudioFrame.from_ndarray(np.float32(waveform).reshape(1, -1), "flt", "mono")
        frame.sample_rate, frame.pts = rate_hz, 0
        for packet in audio_stream.encode(frame) + audio_stream.encode():
            time_s = max(0, float(packet.pts * packet.time_base))
            if callable(shifts_s):
                shift_s = shifts_s(time_s)
            else:
                shift_s = [0, *(shift for start_s, shift in shifts_s.items() if start_s <= time_s)][
                    -1
                ]
            packet.pts = packet.dts = packet.pts + round((origin_s + shift_s) / packet.time_base)
            packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def write_truncated_files(directory):
    """Writes the first half of an 8 s file in each format, and returns the file names."""
    waveform = generate_tone(0, 0, RATE_HZ, channel_count=2, duration_s=8)
    contents = {
        name: encode_audio(waveform, name) for name in ("WAV", "AIFF", "RF64", "FLAC", "OGG", "MP3")
    }
    contents["webm"] = mux_audio(waveform, "webm", "libopus")
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (directory / f"half.{name.lower()}").write_bytes(content[: len(content) // 2])
    return [f"half.{name.lower()}" for name in contents]
