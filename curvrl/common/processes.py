"""Child processes, and this process's cores and streams."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_PARENT_PID_VARIABLE = "CURVRL_PARENT_PID"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_module(module: str, *arguments: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """Run `module` on one thread, in a new interpreter that can import what this one can.

    Unlike multiprocessing, this does not import the user's script again, so the script needs no
    `__main__` guard and the child does not load torch unless it uses it.
    """
    environment = {
        **os.environ,
        **dict.fromkeys(_THREAD_LIMITS, "1"),
        "PYTHONPATH": os.pathsep.join(os.path.realpath(entry) for entry in sys.path),
        _PARENT_PID_VARIABLE: str(os.getpid()),
    }
    return subprocess.Popen([sys.executable, "-P", "-m", module, *arguments], env=environment, **streams)


def exit_with_parent() -> None:
    """Start a thread that ends this process when its parent dies. Call it in a child of `start_module`."""

    def watch(parent_id: int) -> None:
        try:
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        finally:
            os._exit(1)

    threading.Thread(target=watch, args=(int(os.environ[_PARENT_PID_VARIABLE]),), daemon=True).start()


@contextmanager
def diverted(descriptor: int, to: int) -> Iterator[None]:
    """Redirect one file descriptor to another, which also captures what C code writes."""

    def flush() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)

    flush()
    original = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        flush()
        os.dup2(original, descriptor)
        os.close(original)
