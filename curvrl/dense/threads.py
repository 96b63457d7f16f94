"""A second thread for the kernels, which release the GIL.

Work is divided by its size alone. So the results are the same with or without the thread, and whenever it runs.
`ThreadPoolExecutor` would not do: Ctrl-C can leave its locks held, and it refuses work once the main thread has ended.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue

#: Less work than this many multiply-adds is not divided, since waking the thread would cost more than it saves.
LEAST_DIVIDED_WORK = 6_000_000
#: The calling thread's share of divided work. It is above a half, since the other thread starts later.
FIRST_SHARE = 0.56


class _Job:
    """A function that is run once, by whichever thread comes first. The other waits until it is done."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._is_done = False

    def finish(self) -> None:
        with self._lock:
            if not self._is_done:
                self._function()
                self._is_done = True


class _Helper(threading.Thread):
    """Runs the jobs in its queue, until it is given None."""

    def __init__(self) -> None:
        super().__init__(name="curvrl-kernels", daemon=True)
        self.jobs: SimpleQueue[_Job | None] = SimpleQueue()

    def run(self) -> None:
        while job := self.jobs.get():
            with suppress(Exception):  # the job's owner will run it again, and get the error
                job.finish()


_helper: ContextVar[_Helper | None] = ContextVar("helper", default=None)


@contextmanager
def second_thread() -> Iterator[None]:
    """A context in which the kernels use two threads."""
    helper = _Helper()
    helper.start()
    token = _helper.set(helper)
    try:
        yield
    finally:
        _helper.reset(token)
        helper.jobs.put(None)
        helper.join()


def run_balanced(calls: Sequence[tuple[int, Callable[[], None]]]) -> None:
    """Run independent functions, each of which comes with its number of multiply-adds."""
    groups: list[list[Callable[[], None]]] = [[], []]
    loads = [0, 0]
    for work, call in sorted(calls, key=lambda pair: -pair[0]):
        lighter = int(loads[1] / (1 - FIRST_SHARE) < loads[0] / FIRST_SHARE)
        groups[lighter].append(call)
        loads[lighter] += work
    if sum(loads) < LEAST_DIVIDED_WORK or not groups[1]:
        groups = [groups[0] + groups[1]]
    run_parts([partial(_run_in_turn, group) for group in groups])


def run_parts(parts: Sequence[Callable[[], None]]) -> None:
    """Run one function, or two that write to no common memory. If the second raises, it may be run again."""
    helper = _helper.get()
    if helper is None or len(parts) == 1 or not helper.is_alive():  # a forked child has no threads
        _run_in_turn(parts)
        return
    first, second = parts
    job = _Job(second)
    helper.jobs.put(job)
    first()
    job.finish()  # if the other core is busy, the helper may not have started it


def _run_in_turn(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()
