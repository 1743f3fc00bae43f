"""Progress indicators on standard error. This module imports Numba and Rich, so commands import it lazily."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from numba.core import event
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from oddhost.cli.output import print_stderr

if TYPE_CHECKING:
    from oddhost.scan.job import ProgressCallback

DISPLAY_DELAY_SECONDS = 1.5


@contextmanager
def show_progress_bar() -> Iterator["ProgressCallback"]:
    """Yield a callback that updates a progress bar. The bar appears only on a terminal, and only after a delay."""
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )

    def update_bar(stage: str, done: float, total: float | None) -> None:
        if not bar.tasks or bar.tasks[0].description != stage:
            for task_id in bar.task_ids:
                bar.remove_task(task_id)
            bar.add_task(stage, total=total)
        bar.update(bar.task_ids[0], completed=done, total=total)

    timer = threading.Timer(DISPLAY_DELAY_SECONDS, bar.start)
    timer.start()
    try:
        yield update_bar
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()


class _CompileListener(event.Listener):
    def __init__(self) -> None:
        self._has_printed = False

    def on_start(self, compile_event: event.Event) -> None:
        # Numba also compiles its own helpers, which is fast and needs no notice.
        if not self._has_printed and compile_event.data["dispatcher"].py_func.__module__.startswith("oddhost."):
            self._has_printed = True
            print_stderr("Compiling for this machine: up to a minute, on the first run only.")

    def on_end(self, compile_event: event.Event) -> None:
        pass


def show_compile_notice() -> AbstractContextManager[object]:
    """Print one notice if Numba compiles during the block, which happens only on a miss in its disk cache."""
    return event.install_listener("numba:compile", _CompileListener())
