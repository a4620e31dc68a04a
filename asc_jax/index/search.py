"""Exact search over all windows of an index, by similarity to an example or by AudioSet class."""

import difflib
import itertools
import math
import re
from typing import Any

import numpy as np

from asc_jax.data.corpus import format_names
from asc_jax.errors import UserError, require_range
from asc_jax.index import catalogue
from asc_jax.index.catalogue import Index, Window
from asc_jax.storage.outcomes import SEARCH

MAX_RESULT_COUNT = 100_000

_MIN_RECORDING_COUNT = 5  # in the results, by default and if the index has that many
_MIN_TAG_SCORE = 0.001


def search_index(
    index: Index,
    *,
    audio: Any = None,
    tag: str | None = None,
    count: int = 20,
    max_per_recording: int | None = None,
    start_s: float | None = None,
    end_s: float | None = None,
    rate_hz: int | None = None,
    channel: int | None = None,
) -> list[Window]:
    """Finds the windows that resemble an example, or that have an AudioSet class.

    Args:
      index: The result of `load_index`.
      audio: The example, in any form that `embed_audio` takes. Several clips are averaged.
      tag: Instead of `audio`, a name in `index.tag_names` or one of its synonyms, in any case.
      count: The maximum number of results.
      max_per_recording: The number of results that one recording may contribute, unless too few
        recordings match. The default is a fifth of `count`.
      start_s: The start of the example within `audio`.
      end_s: The end of the example within `audio`.
      rate_hz: The sample rate of any arrays in `audio`.
      channel: The only channel of `audio` to use, counted from 1.

    Returns:
      The windows, in descending order of `relevance`.
    """
    require_range("count", count, 1, MAX_RESULT_COUNT)
    require_range("max_per_recording", max_per_recording, 1)
    if (audio is None) == (tag is None):
        raise UserError("search requires either audio or tag, and not both.")
    if tag is None:
        scores = index.vectors @ _embed_example(index, audio, start_s, end_s, rate_hz, channel)
    elif {start_s, end_s, channel} != {None}:
        raise UserError("start_s, end_s and channel apply to audio, not to tag. Remove them.")
    else:
        scores = _score_tag(index, find_tag(index.tag_names, tag))
    return rank_windows(index, scores, count, max_per_recording)


def rank_windows(
    index: Index, scores: np.ndarray, count: int, max_per_recording: int | None = None
) -> list[Window]:
    """Returns the highest of `scores`, `[windows]`, across recordings. Omits scores of -inf."""
    best_scores = np.maximum.reduceat(scores, index.offsets[:-1])
    # Only the recordings with the `count` highest maxima can contribute.
    order = np.argsort(-best_scores, kind="stable")[: np.isfinite(best_scores).sum()]
    recording_indices = itertools.islice(filter(index.is_available, order), count)
    rankings = [_rank_recording(index, i, scores)[:count] for i in recording_indices]
    if not rankings:
        return []
    rows = np.concatenate(rankings)
    quota = max_per_recording or math.ceil(count / _MIN_RECORDING_COUNT)
    round_indices = np.concatenate([np.arange(len(ranking)) // quota for ranking in rankings])
    rows = np.sort(rows[np.lexsort((-scores[rows], round_indices))[:count]])
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    return [index.get_window(row, SEARCH, float(scores[row])) for row in rows]


def find_tag(tag_names: list[str], tag: str) -> int:
    """Returns the index of a class, by its name or one of its comma-separated synonyms."""
    key, names = " ".join(tag.casefold().split()), [name.casefold() for name in tag_names]
    if key in names:
        return names.index(key)
    synonyms = [re.split(r", | \(|\)", name) for name in names]
    matches = [index for index, parts in enumerate(synonyms) if key and key in parts]
    if len(matches) == 1:
        return matches[0]
    matches = matches or [index for index, name in enumerate(names) if key and key in name]
    matches = matches or list(map(names.index, difflib.get_close_matches(key, names)))
    hint = f"Similar names: {format_names((tag_names[index] for index in matches), 10)}."
    remedy = hint if matches else "`asc-jax tag FILE --count=521` lists them."
    raise UserError(f"tag is {tag!r}, which does not name one AudioSet class. {remedy}")


def _score_tag(index: Index, tag_index: int) -> np.ndarray:
    scores = np.zeros(len(index), np.float32)
    positions = np.flatnonzero(index.records["tag_indices"] == tag_index)
    rows, ranks = np.divmod(positions, catalogue.STORED_TAG_COUNT)
    scores[rows] = index.records["tag_scores"][rows, ranks]
    return np.where(scores >= _MIN_TAG_SCORE, scores, -np.inf)


def _embed_example(
    index: Index,
    audio: Any,
    start_s: float | None,
    end_s: float | None,
    rate_hz: int | None,
    channel: int | None,
) -> np.ndarray:
    from asc_jax.index.encoder import embed_clips_in_index  # A search by tag needs no JAX.
    from asc_jax.inference.model import to_clips

    clips = to_clips(audio, rate_hz, allow_tables=True)
    if start_s is not None or end_s is not None:
        if not 0 <= (start_s or 0) < (math.inf if end_s is None else end_s) or end_s == math.inf:
            raise UserError(
                f"start_s is {start_s} and end_s is {end_s}. Use finite times from 0, "
                "with the start before the end."
            )
        clips = [clip._replace(start_s=start_s, end_s=end_s) for clip in clips]
    vector = embed_clips_in_index(index, clips, channel)["vector"].mean(axis=0)
    return vector / max(np.linalg.norm(vector), 1e-12)


def _rank_recording(index: Index, recording_index: int, scores: np.ndarray) -> np.ndarray:
    """Returns a recording's matching rows by descending score, without overlapping windows."""
    rows = np.arange(*index.offsets[recording_index : recording_index + 2])
    if index.is_overlapping_tail(rows[-1:])[0]:
        rows = np.delete(rows, -1 if scores[rows[-1]] <= scores[rows[-2]] else -2)
    rows = rows[np.isfinite(scores[rows])]
    return rows[np.argsort(-scores[rows], kind="stable")]
