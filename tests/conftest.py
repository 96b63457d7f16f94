import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from curvrl.cli import main

torch.set_num_threads(1)  # the tests run side by side
# For fixtures that outlive a test, and for commands in other processes.
_STATE = tempfile.TemporaryDirectory(prefix="curvrl-state-")
os.environ["CURVRL_STATE_DIR"] = _STATE.name


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_typed_yet(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CURVRL_STATE_DIR", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def files_limited_to(monkeypatch):
    """A context in which no file can grow past a number of bytes."""
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a module imported meanwhile would keep a cut .pyc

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
    """Runs the command in an empty folder, and gives its standard output, or its message if it fails as expected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(command, status=0):
        capfd.readouterr()
        returned = main(command.split())
        out, err = capfd.readouterr()
        assert returned == status, err
        if status == 2:
            assert len(err.splitlines()) <= 2 and not out
        return err if status else out

    return run
