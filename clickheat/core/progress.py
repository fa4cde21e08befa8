"""Log messages and progress bars on stderr. The API is silent unless the `clickheat` logger is set to INFO."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

log = logging.getLogger("clickheat")
_progress_lock = threading.Lock()  # held while a progress bar is displayed
_thread_state = threading.local()  # a background thread has the attribute `stop_event`


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar of `total` steps.

    Without a terminal, only `description` is logged. Nested bars and bars on a background thread display nothing.
    """
    if stop_event := getattr(_thread_state, "stop_event", None):
        yield partial(_raise_if_stopped, stop_event)
        return
    if not _progress_lock.acquire(blocking=False):
        yield lambda _: None
        return
    try:
        if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
            log.info(description)
            yield lambda _: None
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), redirect_stdout=False) as progress_bar:
            task_id = progress_bar.add_task(escape(description), total=total)
            yield partial(progress_bar.advance, task_id)
    finally:
        _progress_lock.release()


def track_progress[T](results: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `results`, and advance a progress bar after each one."""
    with show_progress(description, total) as advance:
        for result in results:
            yield result
            advance(1)


@contextmanager
def run_in_background[T](function: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start `function` on another thread, and yield a function that waits for its result.

    If the block exits early, as on Ctrl+C, `function` is cancelled the next time that it reports progress.
    """
    stop_event = threading.Event()
    with ThreadPoolExecutor(1, initializer=setattr, initargs=(_thread_state, "stop_event", stop_event)) as executor:
        try:
            yield executor.submit(function).result
        finally:
            stop_event.set()


def _raise_if_stopped(stop_event: threading.Event, _step_count: int) -> None:
    if stop_event.is_set():
        raise CancelledError
