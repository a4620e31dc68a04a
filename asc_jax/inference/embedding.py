"""Computes embeddings of clips, or of their windows."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from asc_jax.backbones.batching import map_batched, run_batched, to_batchable
from asc_jax.data.audio.metering import Meter
from asc_jax.data.audio.reading import read_blocks, read_windows
from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError
from asc_jax.inference.input_checks import InputMonitor, get_integrity_warning
from asc_jax.inference.predictor import MAX_WINDOW_S, require_valid_window
from asc_jax.progress import logger, track_progress
from asc_jax.storage.files import Tree
from asc_jax.systems.conditioning import AudioReader, make_reader
from asc_jax.systems.contract import Capability, Features, System
from asc_jax.systems.extraction import map_feature_batches, read_system_input


def embed_clips(
    system: System,
    arrays: Tree | None,
    clips: Sequence[Clip],
    channel: int | None = None,
    window_s: float | None = None,
) -> dict[str, np.ndarray]:
    """Computes `Model.embed` for any `system`."""
    extract = system.extract
    if Capability.EXTRACT_TO_EMBED in system.capabilities:
        # No trained component takes these features, so they match those of the untrained config.
        system = system.with_conditioning(None)
        extract = system.extract_to_embed

    @to_batchable
    async def extract_features(reader: AudioReader) -> Features:
        return await run_batched(extract, read_system_input(system, reader))

    outputs = map_audio(extract_features, clips, channel, window_s)
    return collect_embeddings(outputs, lambda batch: system.embed(arrays, batch))


def collect_embeddings[T](
    outputs: Iterable[tuple[Clip, T]], embed_batch: Callable[[list[T]], Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Embeds the outputs of `map_audio`, and adds their file names and any time ranges."""
    clips: list[Clip] = []

    def generate_features() -> Iterator[T]:
        for clip, features in outputs:
            clips.append(clip)
            yield features

    embeddings = map_feature_batches(embed_batch, generate_features())
    columns = {"filename": np.array([clip.name for clip in clips])}
    if any(clip.start_s is not None or clip.end_s is not None for clip in clips):
        columns["start_s"] = np.array([clip.start_s or 0 for clip in clips], float)
        columns["end_s"] = np.array([clip.end_s for clip in clips], float)  # None becomes NaN
    return columns | embeddings


def map_audio[T](
    function: Callable[[AudioReader], T],
    clips: Sequence[Clip],
    channel: int | None = None,
    window_s: float | None = None,
) -> Iterator[tuple[Clip, T]]:
    """Yields each clip or window with the result of `function`, and logs audio warnings."""
    if not clips:
        raise UserError("audio is empty. Pass at least one clip.")

    @to_batchable
    async def process_clip(clip: Clip) -> tuple[Clip, T]:
        monitor = InputMonitor()
        output = await run_batched(function, make_reader(clip, channel=channel, meter=monitor))
        if warning := get_integrity_warning(clip.name, monitor):
            logger.warning("%s", warning)
        if warning := monitor.get_warning():
            logger.warning("'%s' %s", clip.name, warning)
        return clip, output

    if window_s is None:
        return track_progress(map_batched(process_clip, clips), "clips", total=len(clips))
    require_valid_window(window_s, None)

    def generate_windows() -> Iterator[tuple[Clip, AudioReader]]:
        for clip in clips:
            meter = Meter()
            segment = {"start_s": clip.start_s, "end_s": clip.end_s, "channel": channel}
            for window in read_windows(clip.path, window_s, downmix=False, meter=meter, **segment):
                reader = functools.partial(read_blocks, window.samples)
                yield clip._replace(start_s=window.start_s, end_s=window.end_s), reader
            if warning := get_integrity_warning(clip.name, meter):
                logger.warning("%s", warning)

    @to_batchable
    async def process_window(window: tuple[Clip, AudioReader]) -> tuple[Clip, T]:
        return window[0], await run_batched(function, window[1])

    max_pending_count = int(MAX_WINDOW_S / window_s)
    outputs = map_batched(process_window, generate_windows(), max_pending_count=max_pending_count)
    return track_progress(outputs, "windows")
