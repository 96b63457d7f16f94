"""Runs a shard in this process or in a worker process, behind one send/receive interface."""

import contextlib
import errno
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym

from curvrl.common.processes import exit_with_parent, start_module
from curvrl.envs.making.names import adopt_registry, portable_registry
from curvrl.envs.pool.shard import Shard
from curvrl.envs.worlds import isolation
from curvrl.errors import TrainingError, UserError

SILENCE_SECONDS = 60.0
_CLOSING_SECONDS = 5.0
_BUSY_CLOSING_SECONDS = 1.0
_ALL_PIPES_BYTES = 2**21
_ENV_METHODS = ("reset", "step", "rollout", "masks")


class CannotSend(UserError):
    """An environment's factory cannot be pickled."""


class LocalShard:
    """A shard in this process. It is made, and a request runs, when the answer is received."""

    def __init__(self, make_shard: Callable[[], Shard]) -> None:
        self._make_shard = make_shard
        self._shard: Shard | None = None
        self._request: tuple[str, tuple[Any, ...]] = ("describe", ())

    def send(self, method: str, *arguments: Any) -> None:
        self._request = (method, arguments)

    def receive(self) -> Any:
        if self._shard is None:
            self._shard = self._make_shard()
        method, arguments = self._request
        try:
            answer = getattr(self._shard, method)(*arguments)
        except Exception as error:
            if (wrapped := _as_training_error(error, method)) is error:
                raise
            raise wrapped from error
        self._shard.prefetch()
        return answer

    def close(self) -> None:
        if self._shard is not None:
            self._shard.close()


class WorkerShard:
    """A shard in a worker process.

    Its first answer is the shard's description. An answer that was never received is dropped at the next `send`.
    """

    def __init__(self, greeting: bytes, pipe_bytes: int) -> None:
        self._process = start_module("curvrl.envs.pool.workers", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests = self._process.stdin
        self._answers = self._process.stdout
        if sys.platform == "linux":  # a worker whose answer fits the pipe goes on without waiting to be read
            import fcntl

            with contextlib.suppress(PermissionError):  # a user's pipes have a quota
                fcntl.fcntl(self._answers, fcntl.F_SETPIPE_SZ, pipe_bytes)
        self._method = "describe"
        self._has_warned = False
        self.owes_answer = False
        self._write(greeting)

    def send(self, method: str, *arguments: Any) -> None:
        if self.owes_answer:
            self._read()
        self._method = method
        self._write(cloudpickle.dumps((method, arguments)))

    def receive(self) -> Any:
        succeeded, answer = self._read()
        if succeeded:
            return answer
        if (wrapped := _as_training_error(answer, self._method)) is answer:
            raise answer
        raise wrapped from answer

    def hang_up(self) -> None:
        """Close both pipes, which tells the worker to exit."""
        with contextlib.suppress(OSError):
            self._requests.close()  # the worker closes its environments at the end of its input
        self._answers.close()

    def end(self, deadline: float) -> None:
        """Wait for the worker to exit until `deadline` (in `time.monotonic` seconds), then kill it."""
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            self._process.wait()

    def _write(self, message: bytes) -> None:
        try:
            pickle.dump(message, self._requests)  # as bytes, so that a failed unpickling cannot corrupt the stream
            self._requests.flush()
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.EINVAL):  # EINVAL on Windows
                raise self._death_error() from None
            self._process.kill()  # half a message cannot be taken back
            raise
        self.owes_answer = True

    def _read(self) -> tuple[bool, Any]:
        if os.name == "posix":
            self._await_answer()
        try:
            message = pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise self._death_error() from None
        self.owes_answer = False
        return pickle.loads(message)

    def _await_answer(self) -> None:
        poll = select.poll()
        started = time.monotonic()
        poll.register(self._answers, select.POLLIN)
        while not poll.poll(250):  # a signal that another thread took is handled only between waits
            if not self._has_warned and time.monotonic() - started > SILENCE_SECONDS:
                self._has_warned = True
                warnings.warn(
                    f"An environment worker (process {self._process.pid}) has not answered for {SILENCE_SECONDS:g} "
                    "seconds. The environment hangs or is very slow. With one worker, Ctrl-C shows where.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _death_error(self) -> TrainingError:
        self.end(time.monotonic() + _BUSY_CLOSING_SECONDS)
        return TrainingError(
            f"An environment worker (process {self._process.pid}) died with status {self._process.wait()}. "
            "If the environment itself crashes, one worker shows where."
        )


def start_workers(factories: Sequence[Callable[[], Any]]) -> list[WorkerShard]:
    try:
        registry = portable_registry()
        pickled = [cloudpickle.dumps(factory) for factory in factories]
    except Exception as error:  # pickling runs the objects' own code, which may raise anything
        raise CannotSend(f"The environment cannot be sent to a worker ({error}). Use one worker.") from error
    # The first message is compressed to fit the pipe's buffer, so that writing it does not wait for the worker.
    greetings = [zlib.compress(cloudpickle.dumps((registry, factory)), 1) for factory in pickled]
    return [WorkerShard(greeting, max(_ALL_PIPES_BYTES // len(factories), 2**16)) for greeting in greetings]


class _Result:
    """Stands in for a shard in a worker that only calls a function."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._result = function()

    def describe(self) -> Any:
        return self._result

    def prefetch(self) -> None:
        return None

    def close(self) -> None:
        return None


def call_in_worker(function: Callable[[], Any]) -> Any:
    """Call `function` in a fresh worker, and return its result."""
    workers = start_workers([partial(_Result, function)])
    try:
        return workers[0].receive()
    finally:
        close_all(workers)


def close_all(shards: Sequence[LocalShard | WorkerShard]) -> None:
    workers = [shard for shard in shards if isinstance(shard, WorkerShard)]
    is_busy = any(worker.owes_answer for worker in workers)
    deadline = time.monotonic() + (_BUSY_CLOSING_SECONDS if is_busy else _CLOSING_SECONDS)
    for shard in shards:
        if isinstance(shard, WorkerShard):
            shard.hang_up()
        else:
            shard.close()
    for worker in workers:
        worker.end(deadline)


def _as_training_error(error: Exception, method: str) -> Exception:
    """Wrap an environment's exception in a `TrainingError` that is also an instance of the original type."""
    if method not in _ENV_METHODS or isinstance(error, UserError | TrainingError | gym.error.ResetNeeded):
        return error
    message = f"The environment raised {traceback.format_exception_only(error)[0].strip()}"
    members = {"__str__": lambda _: message, "__reduce__": lambda _: (TrainingError, (message,))}
    try:
        error_class: Any = type(type(error).__name__, (type(error), TrainingError), members)
        wrapped = error_class.__new__(error_class)
    except TypeError:
        return TrainingError(message)
    wrapped.args = error.args
    vars(wrapped).update(vars(error))
    return wrapped


def _pickled(answer: Any) -> bytes:
    try:
        return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)  # cloudpickle runs Python code for each array
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(answer)


def _pickled_failure(error: Exception) -> bytes:
    error.add_note("In the worker:\n" + traceback.format_exc())
    try:
        message = cloudpickle.dumps((False, error))
        pickle.loads(message)
    except Exception:  # an exception with its own constructor may not survive pickling
        message = pickle.dumps((False, TrainingError(f"The environment raised {error!r}.")))
    return message


def _serve() -> None:
    """The worker's main loop: build the shard from the first message, then answer requests until the input ends."""
    exit_with_parent()
    isolation.has_caller = False
    # Ctrl-C reaches the whole process group, and the parent needs us to finish its rollout.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests = os.fdopen(0, "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an environment prints must not mix with the answers
    shard = None
    with contextlib.suppress(OSError):  # the parent has hung up
        while requests.peek(1):
            request = pickle.load(requests)
            try:
                if shard is None:
                    registry, factory = pickle.loads(zlib.decompress(request))
                    adopt_registry(registry)
                    shard = pickle.loads(factory)()
                    method = "describe"
                    arguments = ()
                else:
                    method, arguments = pickle.loads(request)
                message = _pickled((True, getattr(shard, method)(*arguments)))
            except Exception as error:
                message = _pickled_failure(error)
            pickle.dump(message, answers)
            answers.flush()
            if shard is not None:
                shard.prefetch()
    with contextlib.suppress(OSError):
        answers.close()
    if shard is not None:
        shard.close()


if __name__ == "__main__":
    _serve()
