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
_NEGLIGIBLE, _STEADY = 0.2, 1.3  # shares of its speed that a joint loses to held damping; from 2 it shakes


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
    def mass_matrix(self, world: int) -> np.ndarray:
        """Of the joints that move, in the description's order, after the six rows of a free base."""

    @abstractmethod
    def photograph(self, world: int, view: View, size: tuple[int, int] = PICTURE) -> np.ndarray: ...

    @abstractmethod
    def show(self, view: View) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def mobility(masses: np.ndarray, joints: int) -> np.ndarray:
    """The joints' accelerations for each unit of their torques."""
    return np.linalg.inv(masses + 1e-12 * np.eye(len(masses)))[len(masses) - joints :, len(masses) - joints :]


def steadying_inertia(damping: np.ndarray, gains: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """What to add to each joint's inertia, so that damping that is held for a time acts as if it were not.

    Held damping slows a joint as if it were lighter, and makes a light one shake ever more. With this, its speed decays
    by exactly `exp(-damping / inertia)` in that time, by which `damping` is multiplied. A real controller holds its
    torque too, so its `gains` count only where they would shake.
    """
    mobile, root = mobility(masses, len(damping)), np.sqrt(damping + gains)
    would_shake = np.linalg.eigvalsh(root[:, None] * mobile * root)[-1] > _STEADY
    held, inertia = damping + would_shake * gains, 1 / np.diag(mobile)
    ratio = np.maximum(held / inertia, _NEGLIGIBLE)
    return np.where(ratio > _NEGLIGIBLE, held / -np.expm1(-ratio) - inertia, 0)
