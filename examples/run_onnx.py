"""Runs an exported model with ONNX Runtime and NumPy alone, and prints a line for each window.

    asc-jax export --model=RUN --output=model.onnx
    python examples/run_onnx.py model.onnx recording.wav
    arecord -q -t raw -f S16_LE -r 32000 | python examples/run_onnx.py model.onnx - --raw

The audio is 16-bit WAV at the sample rate of the export, by default 32 kHz for `scenes`. With
`--raw` it is mono 16-bit PCM with no header, and so with no limit on its length.
"""

import argparse
import contextlib
import json
import sys
import wave
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnxruntime


def read_blocks(file: BinaryIO, rate_hz: int, length: int, is_raw: bool) -> Iterator[np.ndarray]:
    """Yields blocks of `length` mono samples from -1 to 1. The last one may be shorter."""
    read_frames, channel_count = lambda frame_count: file.read(2 * frame_count), 1
    if not is_raw:
        remedy = f"Convert it with: sox IN -b 16 -e signed -r {rate_hz} OUT.wav"
        try:
            audio = wave.open(file)  # noqa: SIM115  (the caller closes the file)
        except (wave.Error, EOFError) as error:
            sys.exit(f"The audio is not 16-bit PCM WAV ({error!r}). {remedy}")
        if (audio.getframerate(), audio.getsampwidth()) != (rate_hz, 2):
            sys.exit(f"The audio is not 16-bit PCM WAV at {rate_hz} Hz. {remedy}")
        read_frames, channel_count = audio.readframes, audio.getnchannels()
    while frame_count := len(data := read_frames(length)) // (2 * channel_count):
        samples = np.frombuffer(data, np.int16, frame_count * channel_count)
        yield (samples.reshape(-1, channel_count).mean(axis=1) / 32768).astype(np.float32)


def make_windows(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Yields the windows of `predict`: the last one ends with the recording.

    A tail of at most a thousandth of a window, such as a codec's padding, gets no window.
    """
    window = np.zeros(0, np.float32)
    for block in blocks:
        if not len(window) or len(block) > length // 1000:
            window = np.append(window, block)[-length:]
            yield np.resize(window, length)  # repeats a recording shorter than one window
    if not len(window):
        sys.exit("The audio has no samples.")


def main(model: str, recording: str, is_raw: bool = False) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    classes, rate_hz = json.loads(metadata["classes"]), int(metadata["rate_hz"])
    *batch_axis, window_length = session.get_inputs()[0].shape
    with contextlib.ExitStack() as stack:
        try:
            is_stdin = recording == "-"
            file = sys.stdin.buffer if is_stdin else stack.enter_context(Path(recording).open("rb"))
        except OSError as error:
            sys.exit(str(error))
        windows = make_windows(read_blocks(file, rate_hz, window_length, is_raw), window_length)
        for number, window in enumerate(windows, 1):
            outputs = session.run(None, {"wave": window[None] if batch_axis else window})
            probabilities, *is_in_distribution = outputs
            label = classes[probabilities.argmax()]
            suffix = "" if all(is_in_distribution) else "\tunfamiliar"
            print(f"{number}\t{label}\t{probabilities.max():.4f}{suffix}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("recording", help="a file, or - for standard input")
    parser.add_argument(
        "--raw", action="store_true", dest="is_raw", help="mono 16-bit PCM with no header"
    )
    main(**vars(parser.parse_args()))
