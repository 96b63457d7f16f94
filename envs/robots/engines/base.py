"""What an engine does for a batch of robots. Arrays have a row for each world."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.motors import Motors

View = tuple[Sequence[float], Sequence[float]]
PICTURE = (320, 240)


@dataclass(frozen=True)
class Scene:
    """All that an engine builds."""

    robot: Description
    motors: Motors
    count: int
    seconds: float
    substeps: int
    floor: bool
    window: bool
    solver_iterations: int
    load_flags: int


class Engine(ABC):
    has_window = False

    @abstractmethod
    def load(self, build: Callable[[int], None]) -> None: ...

    @abstractmethod
    def restart(self, world: int) -> None: ...

    @abstractmethod
    def stand(self, world: int) -> None:
        """Lift a free robot out of the floor. Lower it onto ours, unless the task has placed it."""

    @abstractmethod
    def vary(self, world: int, mass: float, friction: float | None, strength: float) -> None:
        """Factors of the file's masses and actuators, and the friction on the floor, where None is the file's."""

    @abstractmethod
    def advance(self, torques: np.ndarray, speeds: np.ndarray | None) -> None:
        """Simulate until the motors are set again. With `speeds`, the torques are the most that may reach them."""

    @abstractmethod
    def joint_states(self) -> tuple[np.ndarray, np.ndarray]: ...

    @abstractmethod
    def pose(self, link: str | None) -> np.ndarray: ...

    @abstractmethod
    def velocity(self, link: str | None) -> np.ndarray: ...

    @abstractmethod
    def contacts(self, links: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def set_joints(self, world: int, angles: dict[str, float]) -> None: ...

    @abstractmethod
    def place(self, world: int, position: Any, orientation: Any) -> None: ...

    @abstractmethod
    def push(self, world: int, velocity: np.ndarray) -> None: ...

    @abstractmethod
    def photograph(self, world: int, view: View, size: tuple[int, int] = PICTURE) -> np.ndarray: ...

    @abstractmethod
    def show(self, view: View) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
