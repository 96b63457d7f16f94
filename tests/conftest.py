import gc
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from curvrl.cli import main

torch.set_num_threads(1)  # the tests run in parallel processes
# A temporary state folder for fixtures that outlive a test, and for commands in other processes.
_STATE = tempfile.TemporaryDirectory(prefix="curvrl-state-")
os.environ["CURVRL_STATE_DIR"] = _STATE.name


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all the imported modules again


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def empty_state_dir(monkeypatch):
    """Gives each test an empty state folder, so that curvrl remembers nothing that an earlier test typed."""
    monkeypatch.setenv("CURVRL_STATE_DIR", tempfile.mkdtemp(dir=_STATE.name))


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def files_limited_to(monkeypatch):
    """Returns a context manager in which no file can grow past `size` bytes, to simulate a full disk."""
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a module imported meanwhile would leave a truncated .pyc

    @contextmanager
    def limited(size):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


@pytest.fixture
def real_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return folder


@pytest.fixture
def curvrl(tmp_path, monkeypatch, capfd):
    """Returns a function that runs a `curvrl` command in an empty folder and checks its exit status.

    The function returns the standard output, or the standard error if the expected `status` is not 0.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(command, status=0):
        capfd.readouterr()
        exit_status = main(command.split())
        out, err = capfd.readouterr()
        assert exit_status == status, err
        if status == 2:
            assert len(err.splitlines()) <= 2 and not out
        return err if status else out

    return run
