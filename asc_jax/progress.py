"""The package's logger and progress bars. Bars are shown only at log level INFO or lower."""

import functools
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Self

logger = logging.getLogger("asc_jax")


@functools.cache
def _create_bar_type() -> Any:
    from tqdm import tqdm

    class ThreadLockedBar(tqdm):
        """tqdm's default lock spans processes, and so starts a second Python interpreter."""

    ThreadLockedBar.set_lock(threading.RLock())
    return ThreadLockedBar


class ProgressBar:
    """A progress bar on standard error, which appears after 0.5 s on a terminal, or else 15 s."""

    latest_label = ""  # of the most recent bar; error messages use it to name the failed stage

    def __init__(self, label: str, *, total: int | None = None, initial_count: int = 0) -> None:
        ProgressBar.latest_label = label
        self._bar: Any = None
        if logger.isEnabledFor(logging.INFO):
            # A log file retains every update, so update less often if stderr is not a terminal.
            interval_s = 0.5 if sys.stderr.isatty() else 15
            timing_options = {
                "delay": interval_s,
                "mininterval": interval_s,
                "maxinterval": 2 * interval_s,
            }
            self._bar = _create_bar_type()(
                desc=label, total=total, initial=initial_count, leave=False, **timing_options
            )

    def record_step(self, postfix: str = "") -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._bar is not None:
            self._bar.close()


def track_progress[T](items: Iterable[T], label: str, *, total: int | None = None) -> Iterator[T]:
    """Yields `items` while updating a progress bar."""
    total = total or (len(items) if isinstance(items, Sized) else None)
    with ProgressBar(label, total=total) as progress_bar:
        for item in items:
            yield item
            progress_bar.record_step()
