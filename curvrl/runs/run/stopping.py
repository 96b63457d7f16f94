"""Answering Ctrl-C and SIGTERM at once, wherever a run is waiting."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Stopper:
    """Either signal raises KeyboardInterrupt. The first is held back while files that belong together are written."""

    def __init__(self) -> None:
        self.is_stopping = self._is_held = self._is_due = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        if self._is_due:
            self._is_due = False
            raise KeyboardInterrupt

    def _stop(self, *_: object) -> None:
        self._is_due = self._is_held and not self.is_stopping
        self.is_stopping = True
        if not self._is_due:
            raise KeyboardInterrupt
