"""Computes the `scenes` features and the AudioSet scores of audio, with or without an index."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from asc_jax import configs
from asc_jax.backbones.batching import run_batched, to_batchable
from asc_jax.backbones.yamnet import YamnetBackbone
from asc_jax.data.corpus import Clip
from asc_jax.errors import require_range
from asc_jax.index import catalogue, vectors
from asc_jax.index.catalogue import Index
from asc_jax.inference.embedding import collect_embeddings, map_audio
from asc_jax.inference.model import to_clips
from asc_jax.models.yamnet import CLASS_COUNT
from asc_jax.progress import logger
from asc_jax.storage import files
from asc_jax.storage.files import Tree
from asc_jax.storage.weights import get_yamnet_class_names
from asc_jax.systems.conditioning import AudioReader, remove_silence
from asc_jax.systems.scene_features import define_yamnet_features

_MIN_SEGMENT_S, _MAX_SEGMENT_S = 1, 5
# These take over a third of the time of `scenes`, and do not improve the precision of a search.
_OMITTED_SPECTROGRAMS = "whitened", "slow"


class Encoding(NamedTuple):
    sketch: np.ndarray
    tag_scores: np.ndarray  # [521]: the mean over time of YAMNet's scores


class Tags(NamedTuple):
    """The AudioSet classes of a clip or a window.

    Attributes:
      name: The clip's file name.
      start_s: The start of the window or segment, or None for an entire file.
      end_s: Its end, or None.
      scores: YAMNet's mean score, from 0 to 1, by class name and in descending order.
    """

    name: str
    start_s: float | None
    end_s: float | None
    scores: dict[str, float]


class Encoder:
    """YAMNet and a projection, applied to segments of at most `window_s`."""

    def __init__(
        self,
        backbone: YamnetBackbone,
        window_s: float | None,
        projection: vectors.Projection | None = None,
    ) -> None:
        features = define_yamnet_features(
            backbone,
            keep_level=False,
            omitted_spectrograms=_OMITTED_SPECTROGRAMS,
            append_scores=True,
        )
        self.backbone, self.tag_names = backbone, get_yamnet_class_names(backbone.weights)
        self.projection = projection or vectors.generate_projection(features.layers.values())
        self._function, self._rate_hz = features.function, features.rate_hz
        segment_s = np.clip(window_s or _MAX_SEGMENT_S, _MIN_SEGMENT_S, _MAX_SEGMENT_S)
        self._segment_size = round(segment_s * features.rate_hz)

    @classmethod
    def load_from_index(cls, directory: Path, window_s: float) -> Self:
        with catalogue.report_corruption(directory):
            tree = files.read_tree(directory / catalogue.ENCODER_FILE)
            backbone = YamnetBackbone(configs.backbone.get_config("yamnet"), tree["weights"])
            return cls(backbone, window_s, vectors.Projection(**tree["projection"]))

    def to_tree(self) -> Tree:
        return {"weights": self.backbone.weights, "projection": self.projection._asdict()}

    @to_batchable
    async def encode_audio(self, reader: AudioReader) -> Encoding:
        blocks = reader(rate_hz=self._rate_hz, transform=remove_silence)
        output = await run_batched(self._function.compute_mean, blocks, self._segment_size)
        sketch = vectors.compute_sketch(output[:-CLASS_COUNT], self.projection)
        return Encoding(sketch, output[-CLASS_COUNT:])


def load_yamnet(weights: str | os.PathLike[str] | None) -> YamnetBackbone:
    """Loads YAMNet from a file, or from its published URL if `weights` is None or empty."""
    config = configs.backbone.get_config("yamnet")
    config.weights = os.fspath(weights or "")
    return YamnetBackbone(config)


def rank_tags(tag_scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` highest scores, in descending order of score."""
    return np.argsort(-tag_scores, kind="stable")[:count]


def tag_audio(
    audio: Any,
    *,
    window_s: float | None = None,
    count: int = 5,
    weights: str | os.PathLike[str] | None = None,
    rate_hz: int | None = None,
    channel: int | None = None,
) -> Iterator[Tags]:
    """Scores YAMNet's 521 AudioSet classes. The scores do not depend on the recording's gain.

    Args:
      audio: As in `Model.embed`: one clip or several, or the path of a table of clips.
      window_s: The length of a window. By default, each clip is one window.
      count: The number of classes to return for each clip or window.
      weights: YAMNet's weights file. By default, it is downloaded on first use.
      rate_hz: The sample rate of any arrays in `audio`.
      channel: The only channel to use, counted from 1. The default is all channels.

    Returns:
      A lazy iterator with one `Tags` per clip or window.
    """
    require_range("count", count, 1, CLASS_COUNT)
    clips = to_clips(audio, rate_hz, allow_tables=True)
    encoder = Encoder(load_yamnet(weights), window_s)
    for notice in encoder.backbone.notices:
        logger.warning("%s", notice)

    def select_scores(scores: np.ndarray) -> dict[str, float]:
        return {encoder.tag_names[i]: float(scores[i]) for i in rank_tags(scores, count)}

    return (
        Tags(clip.name, clip.start_s, clip.end_s, select_scores(encoding.tag_scores))
        for clip, encoding in map_audio(encoder.encode_audio, clips, channel, window_s)
    )


def embed_audio(
    index: Index,
    audio: Any,
    *,
    window_s: float | None = None,
    rate_hz: int | None = None,
    channel: int | None = None,
) -> dict[str, np.ndarray]:
    """Computes the vectors of any audio in the basis of `index`, which changes with its recordings.

    Args:
      index: The result of `load_index`.
      audio: As in `Model.embed`: one clip or several, or the path of a table of clips.
      window_s: The length of a window. By default, each clip gets one vector.
      rate_hz: The sample rate of any arrays in `audio`.
      channel: The only channel to use, counted from 1. The default is all channels.

    Returns:
      "filename", `[rows]`, and the unit vectors as "vector", `[rows, 64]`. For windows and
      segments, also "start_s" and "end_s", `[rows]`.
    """
    clips = to_clips(audio, rate_hz, allow_tables=True)
    return embed_clips_in_index(index, clips, channel, window_s)


def embed_clips_in_index(
    index: Index, clips: Sequence[Clip], channel: int | None, window_s: float | None = None
) -> dict[str, np.ndarray]:
    def embed_batch(encodings: list[Encoding]) -> dict[str, np.ndarray]:
        sketches = np.stack([encoding.sketch for encoding in encodings])
        return {"vector": vectors.compute_vectors(sketches, index.basis)}

    encoder = Encoder.load_from_index(index.directory, index.settings.window_s)
    return collect_embeddings(
        map_audio(encoder.encode_audio, clips, channel, window_s), embed_batch
    )
