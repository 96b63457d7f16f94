"""curvrl in a checkout without links, in a read-only place, without numba's compiler, and after an upgrade in place."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
TOP_LEVEL = ("agents", "envs", "tasks")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source as Git writes it on Windows, where a link is a text file."""
    folder = tmp_path / "checkout"
    for name in ("curvrl", *TOP_LEVEL):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", *TOP_LEVEL))
    for name in TOP_LEVEL:
        (folder / "curvrl" / name).write_text(f"../{name}")
    return folder


def python(script, checkout, **variables):
    """Runs the script beside the checkout, which is on its path, and returns what it prints."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    variables = inherited | {"PYTHONPATH": str(checkout)} | variables
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=checkout.parent, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


TRAINING = """
from pathlib import Path
import curvrl.agents, curvrl.envs, curvrl.tasks
from curvrl.cli import main
from curvrl.runs.run.given import new_settings

for package in (curvrl.agents, curvrl.envs, curvrl.tasks):
    assert Path(package.__file__).resolve().parents[1] == Path("checkout").resolve()
# A run records the user's own code, which curvrl's packages are not.
assert "code" not in new_settings(None, {"env": "curvrl.envs.basketball.env:BasketballEnv"})
Path("checkout/mine.py").write_text("from gymnasium.envs.classic_control import PendulumEnv")
assert list(new_settings(None, {"env": "mine:PendulumEnv"})["code"]) == ["mine"]
flags = "--n-envs 2 --workers 2 --n-steps 32 --steps 256 --learning-starts 64 --critic-provider ekfac --eval-episodes 1"
assert main(f"train --env Pendulum-v1 {flags} --out run".split()) == 0
assert curvrl.agents.TRPO.load("run").policy.is_fitted
"""


def test_a_checkout_without_links_trains_on_its_own_files_with_the_jit_disabled(checkout):
    assert "Return over 1 episodes" in python(TRAINING, checkout, NUMBA_DISABLE_JIT="1")


# A small kernel stands in for those of kernels.py, which take long to compile. Like them, it inlines another file.
KERNEL = """
from curvrl.dense.jit import compiled
from curvrl.dense.callee import value

@compiled
def kernel():
    return value()
"""
CALLEE = """
from curvrl.dense.jit import compiled

@compiled
def value():
    return {}
"""
CALL = "from curvrl.dense.caller import kernel; print(kernel(), kernel.stats.cache_hits.total())"


def test_the_cache_is_used_until_a_file_that_a_kernel_inlines_changes(checkout):
    (checkout / "curvrl/dense/caller.py").write_text(KERNEL)
    (checkout / "curvrl/dense/callee.py").write_text(CALLEE.format(1))
    assert python(CALL, checkout) == "1 0\n"
    assert python(CALL, checkout) == "1 1\n"
    (checkout / "curvrl/dense/callee.py").write_text(CALLEE.format(20))
    assert python(CALL, checkout) == "20 0\n"


PRODUCT = """
import numpy as np
import curvrl.dense.kernels
from curvrl.dense.product import multiply

out = np.zeros((1, 16), np.float32)
multiply(np.full((1, 2), 3, np.float32), np.ones((2, 16), np.float32), out, out)
print(set(out[0].tolist()))
"""


def test_the_kernels_run_where_no_cache_can_be_written(checkout):
    blocker = checkout / "curvrl/dense/__pycache__"
    blocker.touch()  # a file in a folder's place stops root too, which permissions do not
    assert python(PRODUCT, checkout, HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == "{6.0}\n"


def test_the_wheel_lists_every_package():
    folders = PROJECT["tool"]["setuptools"]["package-dir"]
    on_disk = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in folders.items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == on_disk


def test_no_torch_whose_weights_only_can_be_subverted_is_accepted():
    (torch,) = (entry for entry in map(Requirement, PROJECT["project"]["dependencies"]) if entry.name == "torch")
    assert "2.9.1" not in torch.specifier and "2.10.0" in torch.specifier
