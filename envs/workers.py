"""A shard that answers requests, in this process or in a worker of its own."""

import contextlib
import os
import pickle
import signal
import subprocess
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from curvrl.envs.shard import Shard
from curvrl.envs.worlds import Worlds
from curvrl.errors import TrainingError
from curvrl.processes import exit_with_parent, start_module


class LocalShard:
    def __init__(self, make_worlds: Callable[[], Worlds]) -> None:
        self._shard = Shard(make_worlds)
        self._request: tuple[str, tuple[Any, ...]] = ("spaces", ())

    def send(self, method: str, *arguments: Any) -> None:
        self._request = (method, arguments)

    def receive(self) -> Any:
        method, arguments = self._request
        return getattr(self._shard, method)(*arguments)

    def close(self) -> None:
        self._shard.close()


class WorkerShard:
    """The first answer is the spaces. A request whose answer was never fetched is dropped at the next."""

    def __init__(self, make_worlds: Callable[[], Worlds]) -> None:
        greeting = cloudpickle.dumps(make_worlds)
        self._process = start_module("curvrl.envs.workers", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._write(greeting)

    def send(self, method: str, *arguments: Any) -> None:
        if self._owes_answer:
            self._read()
        self._write(cloudpickle.dumps((method, arguments)))

    def receive(self) -> Any:
        succeeded, answer = self._read()
        if not succeeded:
            raise answer
        return answer

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()  # the worker closes its worlds at the end of its input
        self._answers.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _write(self, message: bytes) -> None:
        try:
            self._requests.write(message)
            self._requests.flush()
        except BrokenPipeError:
            raise self._death() from None
        self._owes_answer = True

    def _read(self) -> tuple[bool, Any]:
        try:
            answer = pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise self._death() from None
        self._owes_answer = False
        return answer

    def _death(self) -> TrainingError:
        self._process.kill()
        return TrainingError(
            f"An environment worker (process {self._process.pid}) died with status {self._process.wait()}. "
            "If the environment itself crashes, one worker shows where."
        )


def _failure(error: Exception) -> bytes:
    error.add_note("In the worker:\n" + traceback.format_exc())
    try:
        message = cloudpickle.dumps((False, error))
        pickle.loads(message)
    except Exception:  # an exception with its own constructor may not survive pickling
        message = pickle.dumps((False, TrainingError(f"The environment raised {error!r}.")))
    return message


def _serve() -> None:
    exit_with_parent()
    # Ctrl-C reaches the whole process group, and the parent needs us to finish its rollout.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an environment prints must not mix with the answers
    shard = None
    try:
        while requests.peek(1):
            try:
                if shard is None:
                    shard = Shard(pickle.load(requests))
                    method, arguments = "spaces", ()
                else:
                    method, arguments = pickle.load(requests)
                message = cloudpickle.dumps((True, getattr(shard, method)(*arguments)))
            except Exception as error:
                message = _failure(error)
            answers.write(message)
            answers.flush()
    except BrokenPipeError:
        pass
    if shard is not None:
        shard.close()


if __name__ == "__main__":
    _serve()
