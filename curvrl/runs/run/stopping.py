"""Handling Ctrl-C and SIGTERM immediately, wherever a run is waiting."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Stopper:
    """A context in which SIGINT and SIGTERM both raise KeyboardInterrupt."""

    def __init__(self) -> None:
        self.is_stopping = self._is_held = self._is_pending = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Delay the first signal until the block ends, for writing files that belong together."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        if self._is_pending:
            self._is_pending = False
            raise KeyboardInterrupt

    def _stop(self, *_: object) -> None:
        self._is_pending = self._is_held and not self.is_stopping
        self.is_stopping = True
        if not self._is_pending:
            raise KeyboardInterrupt
