"""What the runner gives a benchmark: its size, and the folders for what it writes."""

import importlib.util
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from benchmarks.common.results import Results, commit_of
from benchmarks.defaults import AGENTS

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[2]
#: Settings are tuned on seeds below 30, and reported on these.
SEEDS = (100, 101, 102)
BULLET_ROBOTS = ("HopperBulletEnv-v0", "Walker2DBulletEnv-v0", "HalfCheetahBulletEnv-v0", "AntBulletEnv-v0")
_TINY_STEPS = 256
#: The name to install, where it is not the module's.
_PACKAGES = {"asdl": "asdfghjkl", "Box2D": "box2d", "cv2": "opencv-python-headless", "sbx": "sbx-rl"}


def skip(part: str, remedy: str) -> None:
    print(f"Skipped {part}: {remedy}.")


def can_run(part: str, *modules: str) -> bool:
    """Whether the modules that a part needs are installed. If not, it prints that the part is skipped."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        skip(part, f"install {' and '.join(_PACKAGES.get(module, module) for module in missing)}")
    return not missing


@dataclass(frozen=True)
class Bench:
    """A tiny bench runs a full one's code on a few steps of a few cases, and mostly in this process."""

    tiny: bool = False
    results_folder: Path = ROOT / "benchmarks" / "results"
    runs_folder: Path = ROOT / "runs" / "benchmarks"
    figures_folder: Path = ROOT / "docs" / "images"
    commit: str = field(default_factory=lambda: commit_of(ROOT))

    @classmethod
    def in_folder(cls, folder: Path, tiny: bool) -> Self:
        folder = folder.resolve()
        return cls(tiny, folder / "results", folder / "runs", folder / "figures")

    def size(self, full: T, tiny: T) -> T:
        """The value for this bench's size."""
        return tiny if self.tiny else full

    def steps(self, full: int) -> int:
        """The length of a training run."""
        return self.size(full, _TINY_STEPS)

    def few(self, cases: Iterable[T], count: int = 1) -> list[T]:
        """All the cases, or the first `count` at the tiny size."""
        return list(itertools.islice(cases, self.size(None, count)))

    def results(self, name: str, defaults: str, **labels: Any) -> Results:
        """The rows of `<name>.jsonl` that have these labels. `defaults` is a value from `benchmarks.defaults`."""
        return Results(self.results_folder / f"{name}.jsonl", self._stamp(defaults), self.commit, labels)

    def run_path(self, *names: str) -> Path:
        """Where to keep a run or a model. The path changes with the agents' defaults, so no stale run is resumed."""
        return self.runs_folder.joinpath(self._stamp(AGENTS), *names)

    def figure_path(self, name: str) -> Path:
        self.figures_folder.mkdir(parents=True, exist_ok=True)
        return self.figures_folder / name

    def processes(self, count: int = 1) -> Executor:
        """A pool of new interpreters, or one thread at the tiny size."""
        if self.tiny:
            return ThreadPoolExecutor(1)
        return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))

    def in_new_process(self, function: Callable[..., T], *arguments: Any) -> T:
        with self.processes() as pool:
            return pool.submit(function, *arguments).result()

    def side_by_side(self, functions: Sequence[Callable[[], T]], jobs: int) -> list[T]:
        """The results of functions that each wait for a command, with `jobs` of them running at a time."""
        if self.tiny:  # the commands then run in this process, which can hold only one
            return [function() for function in functions]
        with ThreadPoolExecutor(jobs) as pool:
            return list(pool.map(lambda function: function(), functions))

    def _stamp(self, defaults: str) -> str:
        """Tiny rows and runs are marked, so that a full bench never takes them for its own."""
        return self.size(defaults, f"{defaults}-tiny")
