"""Blocking calls that the caller must be able to abandon."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def run_in_background(function: Callable[[], Result], thread_name: str) -> Future[Result]:
    """Run `function` in a daemon thread. Unlike the thread of an executor, that does not block process exit."""
    future: Future[Result] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, name=thread_name, daemon=True).start()
    return future
