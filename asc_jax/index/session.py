"""The state of the labelling page: which clip each tab shows, and what it can undo."""

import contextlib
import dataclasses
import functools
import shlex
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError
from asc_jax.index import selection
from asc_jax.index.catalogue import Index
from asc_jax.index.label_table import REVIEWED_COLUMN, LabelTable
from asc_jax.progress import logger
from asc_jax.storage import files
from asc_jax.storage.outcomes import SAMPLING_COLUMN, get_sampling

_RESERVATION_TIMEOUT_S = 120  # after which the clips of an idle tab may be shown in another
_REVIEWED = "yes"
_QUEUE_LENGTH = 2  # the displayed clip, and one that the page preloads

type _ClipKey = tuple[str, float, float | None]


class _Action(NamedTuple):
    """A label or a skip, with the state that undoing it restores."""

    item_id: int
    label: str | None  # None for a skip
    previous_row: Clip | None  # None if the table had no row for the clip


@dataclasses.dataclass
class _Tab:
    queue: list[int] = dataclasses.field(default_factory=list)  # item IDs
    history: list[_Action] = dataclasses.field(default_factory=list)
    last_request_s: float = 0.0


class LabelSession:
    """Queues the table's unlabelled or unreviewed rows, and then suggested windows.

    It is not thread-safe. An item's ID is its position in `items`, the clips queued so far.
    """

    def __init__(self, index: Index | None, table_path: Path) -> None:
        self.index, self.table = index, LabelTable(table_path)
        self._is_review = self.table.is_review
        self.items: list[Clip] = []
        self._tabs = defaultdict[str, _Tab](_Tab)
        self._classes: list[str] = []
        self._skipped_keys: set[_ClipKey] = set()
        if index is None and not self._is_review:
            raise UserError(f"{table_path} is not a run's review.tsv, so it requires an index.")
        if index is not None:
            self._find_rows = functools.cache(index.find_rows)
            self._sampler = selection.WindowSampler(index)
            self._skips_path = index.directory / f"skipped-{files.hash_json(str(self.table.path))}"
            with contextlib.suppress(*files.READ_ERRORS, TypeError):
                self._skipped_keys = set(map(tuple, files.read_json(self._skips_path)))
        if warning := self._describe_unmatched_labels(self._match_labels()):
            logger.warning("%s", warning)
        pending_clips = filter(self._is_pending, self.table.clips)
        if omitted_count := sum(not self._can_serve(clip) for clip in pending_clips):
            logger.warning("Rows omitted because their audio is not indexed: %d.", omitted_count)

    def get_state(self, tab_id: str) -> dict[str, Any]:
        """Fills the tab's queue, and returns the state that the page displays."""
        tab = self._tabs[tab_id]
        tab.last_request_s = time.monotonic()
        with self.table.acquire_lock():
            labels = self._match_labels()
            self._fill_queue(tab, labels)
            class_counts = self._count_classes()
            pending_count = sum(map(self._is_pending, self.table.clips))
            return {
                "is_review": self._is_review,
                "table_name": self.table.path.name,
                "table_path": shlex.quote(str(self.table.path)),
                "item": self._describe_item(tab.queue[0], labels) if tab.queue else None,
                "preload_ids": tab.queue[1:],
                "classes": [{"name": name, "count": class_counts[name]} for name in self._classes],
                "done_count": len(self.table.clips) - pending_count,
                "pending_count": pending_count,
                "skipped_count": len(self._skipped_keys),
                "warning": self._describe_unmatched_labels(labels),
                "can_undo": bool(tab.history),
                "progress": labels and selection.measure_progress(self._sampler, labels)._asdict(),
            }

    def set_label(self, tab_id: str, item_id: int, text: str) -> str:
        """Saves a label, and returns a confirmation."""
        with self.table.acquire_lock():
            clip, label = self.items[item_id], self.table.parse_label(text)
            row_index = self._find_table_row(clip)
            previous_row = None if row_index is None else self.table.clips[row_index]
            if previous_row and not self._is_pending(previous_row):
                raise UserError(
                    f"'{label}' was not saved: that clip was labelled '{previous_row.label}' in "
                    "another tab or program."
                )
            if row_index is None:
                self.table.append_row(clip._replace(label=label))
            elif self._is_review:
                self.table.update_row(row_index, label, **{REVIEWED_COLUMN: _REVIEWED})
            else:
                self.table.update_row(row_index, label)
        self._tabs[tab_id].history.append(_Action(item_id, label, previous_row))
        return f"Saved '{label}'."

    def skip_item(self, tab_id: str, item_id: int) -> str:
        self._set_skipped_keys(self._skipped_keys | {self._get_key(self.items[item_id])})
        self._tabs[tab_id].history.append(_Action(item_id, None, None))
        return "Skipped."

    def undo_action(self, tab_id: str) -> str:
        """Reverts the tab's last label or skip, and shows that clip again."""
        if not (tab := self._tabs[tab_id]).history:
            raise UserError("This tab has nothing to undo.")
        item_id, label, previous_row = tab.history[-1]
        if label is None:
            self._set_skipped_keys(self._skipped_keys - {self._get_key(self.items[item_id])})
        elif not self._revert_label(self.items[item_id], label, previous_row):
            tab.history.pop()
            raise UserError(f"'{label}' was not undone: another program has changed that row.")
        tab.history.pop()
        tab.queue = list(dict.fromkeys([item_id, *tab.queue]))
        return "Undid the skip." if label is None else f"Undid '{label}'."

    def restore_skipped_items(self) -> str:
        self._set_skipped_keys(set())
        return "Skipped clips will be queued again."

    def _match_labels(self) -> selection.MatchedLabels | None:
        if self.index is None or self._is_review:
            return None
        return selection.match_labels(self.table.clips, self._find_rows)

    def _describe_unmatched_labels(self, labels: selection.MatchedLabels | None) -> str:
        return selection.describe_unmatched_labels(self.table.clips, labels) if labels else ""

    def _revert_label(self, clip: Clip, label: str, previous_row: Clip | None) -> bool:
        with self.table.acquire_lock():
            row_index = self._find_table_row(clip, prefer_pending=False)
            if row_index is None or self.table.clips[row_index].label != label:
                return False
            if previous_row is None:
                self.table.delete_row(row_index)
            else:
                cells = {REVIEWED_COLUMN: ""} if self._is_review else {}
                self.table.update_row(row_index, previous_row.label, **cells)
            return True

    def _fill_queue(self, tab: _Tab, labels: selection.MatchedLabels | None) -> None:
        pending_clips = [clip for clip in self.table.clips if self._is_pending(clip)]
        closed_keys = set(map(self._get_key, self.table.clips)) - set(
            map(self._get_key, pending_clips)
        )
        closed_keys |= self._skipped_keys
        tab.queue = [i for i in tab.queue if self._get_key(self.items[i]) not in closed_keys]
        while len(tab.queue) < _QUEUE_LENGTH:
            min_request_s = time.monotonic() - _RESERVATION_TIMEOUT_S
            reserved_clips = [
                self.items[item_id]
                for open_tab in self._tabs.values()
                for item_id in open_tab.queue
                if open_tab.last_request_s >= min_request_s
            ]
            clip = self._choose_clip(pending_clips, reserved_clips, labels)
            if clip is None and not tab.queue:  # The other tabs may have been closed.
                clip = self._choose_clip(pending_clips, [], labels)
            if clip is None:
                return
            tab.queue.append(len(self.items))
            self.items.append(clip)

    def _choose_clip(
        self,
        pending_clips: list[Clip],
        reserved_clips: list[Clip],
        labels: selection.MatchedLabels | None,
    ) -> Clip | None:
        excluded_keys = self._skipped_keys | set(map(self._get_key, reserved_clips))
        for clip in pending_clips:
            if self._get_key(clip) not in excluded_keys and self._can_serve(clip):
                return clip
        if labels is None:
            return None
        rows = [
            row for path, *times in excluded_keys for row in self._find_rows(Path(path), *times)
        ]
        samplings = [*labels.samplings, *(get_sampling(clip.columns) for clip in reserved_clips)]
        labels = labels._replace(samplings=samplings)
        for window in self._sampler.choose_windows(labels, 1, rows):
            start_s, end_s = round(window.start_s, 6), round(window.end_s, 6)
            columns = ((SAMPLING_COLUMN, window.sampling),)
            return Clip(
                str(window.path), window.path, start_s=start_s, end_s=end_s, columns=columns
            )
        return None

    def _describe_item(self, item_id: int, labels: selection.MatchedLabels | None) -> dict:
        clip, tags = self.items[item_id], tuple[str, ...]()
        row_index = self._find_table_row(clip)
        suggested_label = None if row_index is None else self.table.get_suggested_label(row_index)
        if self.index is not None:
            rows = self._find_rows(clip.file_path, clip.start_s, clip.end_s)
            tags = self.index.get_window(rows[0], "").tags
            if labels:
                suggested_label = selection.predict_label(self.index, labels, rows)
        return {
            "id": item_id,
            "name": clip.file_path.name,
            "directory": str(clip.file_path.parent),
            "start_s": clip.start_s,
            "end_s": clip.end_s,
            "label": clip.label,
            "suggested_label": suggested_label,
            "sampling": get_sampling(clip.columns),
            "tags": tags,
        }

    def _count_classes(self) -> Counter[str]:
        """Also updates `_classes`, in which a class retains its position, and so its key."""
        class_counts = Counter(clip.label for clip in self.table.clips if clip.label)
        new_classes = [name for name in class_counts if name not in self._classes]
        self._classes += sorted(new_classes) if self._is_review else new_classes
        while self._classes and not class_counts[self._classes[-1]] and not self._is_review:
            self._classes.pop()
        return class_counts

    def _find_table_row(self, clip: Clip, *, prefer_pending: bool = True) -> int | None:
        key, clips = self._get_key(clip), self.table.clips
        indices = (index for index, row_clip in enumerate(clips) if self._get_key(row_clip) == key)
        return max(
            indices, key=lambda i: self._is_pending(clips[i]) == prefer_pending, default=None
        )

    def _is_pending(self, clip: Clip) -> bool:
        return (
            (REVIEWED_COLUMN, _REVIEWED) not in clip.columns if self._is_review else not clip.label
        )

    def _can_serve(self, clip: Clip) -> bool:
        return (
            self.index is None or len(self._find_rows(clip.file_path, clip.start_s, clip.end_s)) > 0
        )

    def _set_skipped_keys(self, keys: set[_ClipKey]) -> None:
        self._skipped_keys = keys
        if self.index is not None:
            with contextlib.suppress(OSError):  # With a read-only index they last for the session.
                files.write_json(self._skips_path, list(keys))

    def _get_key(self, clip: Clip) -> _ClipKey:
        return str(self.table.resolve_path(clip.file_path)), clip.start_s or 0.0, clip.end_s
