"""Reads standard input as a live recording."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from types import FrameType

from asc_jax.data.audio.decoders import AudioError, RawFormat
from asc_jax.data.audio.live import RAW_FLAGS_EXAMPLE, RAW_SUBTYPES, PipeDecoder
from asc_jax.data.audio.reading import MAX_CHANNEL_COUNT, MAX_RATE_HZ, MIN_RATE_HZ
from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError, require_choice, require_range

CLIP_NAME = "-"
MESSAGE_INTERVAL_S = 600
"""The minimum duration of live audio between two log messages of one type."""

_PIPE_BUFFER_BYTES = 2**20  # Linux's default maximum


def prepare_pipe() -> None:
    """Enlarges the pipe's buffer, since a recorder drops samples while that is full."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError(
            "- reads WAV or raw PCM from a pipe, as in `arecord -t raw -f S16_LE -r 16000 -c 1 | "
            f"asc-jax predict ... - {RAW_FLAGS_EXAMPLE}`."
        )
    if sys.platform == "linux":
        import fcntl

        # Fails if standard input is a file, or if the user has reached the limit on pipe memory.
        with contextlib.suppress(OSError):
            fcntl.fcntl(sys.stdin.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BUFFER_BYTES)


def parse_raw_format(flags: argparse.Namespace) -> RawFormat | None:
    """Returns None if no `--raw_*` flag is set. A default would decode other PCM as noise."""
    values = flags.raw_format, flags.raw_rate_hz, flags.raw_channels
    if values == (None, None, None):
        return None
    if None in values:
        raise UserError(f"Raw PCM needs all three of its flags, as in {RAW_FLAGS_EXAMPLE}.")
    require_choice("--raw_format", flags.raw_format, RAW_SUBTYPES)
    require_range("--raw_rate_hz", flags.raw_rate_hz, MIN_RATE_HZ, MAX_RATE_HZ)
    require_range("--raw_channels", flags.raw_channels, 1, MAX_CHANNEL_COUNT)
    return RawFormat(flags.raw_rate_hz, flags.raw_channels, RAW_SUBTYPES[flags.raw_format])


def open_clip(flags: argparse.Namespace) -> Clip:
    read_bytes = sys.stdin.buffer.read1  # type: ignore[union-attr]
    return Clip(CLIP_NAME, PipeDecoder(read_bytes, CLIP_NAME, parse_raw_format(flags)))


@contextlib.contextmanager
def end_input_on_signal() -> Iterator[list[int]]:
    """Converts SIGINT, SIGTERM or SIGHUP to end of input. Yields the list of received signals."""
    received_signals: list[int] = []
    handled_signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup`
        handled_signals.append(signal.SIGHUP)
    previous_handlers = {signum: signal.getsignal(signum) for signum in handled_signals}
    terminal_descriptors = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def handle_signal(signum: int, frame: FrameType | None) -> None:
        # A second SIGINT or SIGTERM stops the program immediately. SIGHUP stays handled, because
        # both the shell and the kernel send it on a hangup.
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, previous_handlers[stop_signal])
        for descriptor in terminal_descriptors:
            if not os.isatty(descriptor):  # The terminal is closed, and a write would raise EIO.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        received_signals.append(signum)
        if len(received_signals) == 1:
            _close_input()

    for signum in handled_signals:
        signal.signal(signum, handle_signal)
    try:
        yield received_signals
    except AudioError:
        if not received_signals:  # A signal may have truncated the WAV header.
            raise
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)


def _close_input() -> None:
    """Replaces standard input with a file of the bytes that are already in the pipe."""
    descriptor = sys.stdin.fileno()
    with tempfile.TemporaryFile(buffering=0) as remainder_file:
        with contextlib.suppress(OSError):  # The pipe is empty, or the disk is full.
            os.set_blocking(descriptor, False)
            try:
                remainder_file.write(os.read(descriptor, _PIPE_BUFFER_BYTES))
            finally:
                os.set_blocking(descriptor, True)
        remainder_file.seek(0)
        # Python retries the interrupted read, which then reads this file to its end.
        os.dup2(remainder_file.fileno(), descriptor)
