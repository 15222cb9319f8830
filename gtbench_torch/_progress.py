"""Progress bars for work that takes over a second."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterator

from tqdm import tqdm

from ._errors import escape_unprintable

#: Progress is shown only once the work has taken this long.
_PROGRESS_DELAY_SECONDS = 1.0
_SECONDS_BETWEEN_LOG_LINES = 10.0


@contextlib.contextmanager
def show_progress(name: str, unit: str, *, log_if_not_terminal: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Show a bar if stderr is a terminal, and yield a callback that takes the completed count and the total.

    Elsewhere it prints nothing, or with `log_if_not_terminal` a line at fixed intervals.
    """
    is_terminal = False
    with contextlib.suppress(AttributeError, ValueError):  # stderr may be None, a logging adapter, or closed
        is_terminal = sys.stderr.isatty()
    bar_class, bar_format = (_ProgressBar, None) if is_terminal else (_ProgressLog, "{desc}: {n:,} of {total:,}{unit}")
    with bar_class(
        desc=escape_unprintable(name),
        total=0,
        unit=f" {unit}",
        bar_format=bar_format,
        delay=_PROGRESS_DELAY_SECONDS,
        miniters=1,
        leave=False,
        disable=not (is_terminal or log_if_not_terminal),
    ) as bar:

        def update_progress(completed_count: int, total: int) -> None:
            bar.total = total
            bar.update(completed_count - bar.n)

        yield update_progress


def iterate_with_progress[Item](items: Collection[Item], name: str, unit: str) -> Iterator[Item]:
    """Yield `items` under the bar of `show_progress`. An item is complete when the next one is requested."""
    with show_progress(name, unit) as update_progress:
        for completed_count, item in enumerate(items, start=1):
            yield item
            update_progress(completed_count, len(items))


class _ProgressBar(tqdm):
    """A tqdm without its monitor thread, and without its interprocess lock, for which Python may start a process."""

    monitor_interval = 0


_ProgressBar.set_lock(threading.RLock())


class _ProgressLog(_ProgressBar):
    """Progress for a log file, which cannot be redrawn, and so gets a new line at fixed intervals."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # an empty `msg` clears the bar
            print(self, file=self.fp, flush=True)
            self.mininterval = _SECONDS_BETWEEN_LOG_LINES
