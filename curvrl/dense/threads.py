"""A second thread for the kernels, which release the GIL.

Work is divided by its size alone. So the results are the same with or without the thread, and whenever it runs.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

#: Less work than this many multiply-adds is not divided, since waking the thread would cost more than it saves.
LEAST_DIVIDED_WORK = 6_000_000
#: The calling thread's share of divided work. It is above a half, since the other thread starts later.
FIRST_SHARE = 0.56

_executor: ContextVar[ThreadPoolExecutor | None] = ContextVar("executor", default=None)


@contextmanager
def second_thread() -> Iterator[None]:
    """A context in which the kernels use two threads."""
    with ThreadPoolExecutor(1, "curvrl-kernels") as executor:
        token = _executor.set(executor)
        try:
            yield
        finally:
            _executor.reset(token)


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
    """Run one function, or two that write to no common memory."""
    executor = _executor.get()
    if executor is None or len(parts) == 1:
        _run_in_turn(parts)
        return
    first, second = parts
    future = executor.submit(second)
    try:
        first()
    finally:
        # If the other core is busy, the thread may not have started yet. Doing its part here is then sooner.
        is_taken_back = future.cancel()
        if not is_taken_back:
            future.result()
    if is_taken_back:
        second()


def _run_in_turn(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()
