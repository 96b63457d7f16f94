"""The interface of a physics engine for a batch of robots. Arrays have a row for each environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.motors import Motors
from curvrl.errors import TrainingError

View = tuple[Sequence[float], Sequence[float]]
PICTURE = (320, 240)
DEFAULT_SOLVER_ITERATIONS = 50
_DIVERGED_SPEED = 1e4  # in rad/s or m/s
_LIMIT_ERP = 0.2  # PyBullet's default: the fraction of a joint's overshoot that is corrected in a substep


@dataclass(frozen=True)
class Scene:
    """Everything that an engine needs to build `count` environments.

    Attributes:
        seconds, substeps: the length of one step, and its number of substeps, in which the motors' laws are stated.
        refinement: the number of physics steps in a substep.
        varies_friction: whether the floor's friction is known to be randomised.
        has_contacts: if false, nothing in an MJCF file collides.
        is_trial: whether `Engine.advance` takes a single physics step, so that a trial sees every one.
    """

    robot: Description
    motors: Motors
    count: int
    seconds: float
    substeps: int
    floor: bool
    window: bool
    solver_iterations: int = DEFAULT_SOLVER_ITERATIONS
    load_flags: int = 0
    refinement: int = 1
    varies_friction: bool = False
    has_contacts: bool = True
    is_trial: bool = False

    @property
    def timestep(self) -> float:
        """The length of a physics step in seconds."""
        return self.seconds / (self.substeps * self.refinement)

    @property
    def steps_per_update(self) -> int:
        """The number of physics steps between two updates of the motors."""
        return self.substeps * self.refinement // self.motors.updates

    @property
    def steps_per_advance(self) -> int:
        return 1 if self.is_trial else self.steps_per_update

    @property
    def limit_erp(self) -> float:
        """The fraction of a joint's overshoot that is corrected in a physics step."""
        return _LIMIT_ERP / self.refinement


class Engine(ABC):
    """Simulates a batch of robots. Where a method takes a link's name, None means the base."""

    has_window = False
    _scene: Scene

    @abstractmethod
    def load(self, build: Callable[[int], None]) -> None:
        """Create the simulations. PyBullet calls `build(client)` for each one, before it loads the robot."""

    @abstractmethod
    def restart(self, env_index: int) -> None:
        """Restore one environment's initial state."""

    @abstractmethod
    def stand(self, env_index: int) -> None:
        """Lift a free robot out of the floor, or lower it onto the scene's floor unless the task has placed it."""

    @abstractmethod
    def vary(self, env_index: int, mass: float, friction: float | None, strength: float) -> None:
        """Scale the file's masses and actuator strengths, and set the floor friction (None restores the file's)."""

    @abstractmethod
    def advance(self, torques: np.ndarray, speeds: np.ndarray | None) -> None:
        """Simulate until the next motor update. With target `speeds`, `torques` are the motors' torque limits."""

    @abstractmethod
    def end_step(self) -> None:
        """Called after a step's last `advance`. Raises a `TrainingError` if the simulation has diverged."""

    def solver_error(self) -> float:
        """Return the largest error in speed that the solver left in a trial's last physics step."""
        return 0.0

    @abstractmethod
    def movable_states(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and speeds of all hinges and slides, each of shape (envs, movable joints)."""

    @abstractmethod
    def joint_states(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the driven joints' positions and speeds, each of shape (envs, joints)."""

    @abstractmethod
    def pose(self, link: str | None) -> np.ndarray:
        """Return a link frame's position and quaternion (x, y, z, w), of shape (envs, 7)."""

    @abstractmethod
    def velocity(self, link: str | None) -> np.ndarray:
        """Return a link frame's linear and angular velocity along the global axes, of shape (envs, 6)."""

    @abstractmethod
    def contacts(self, links: Sequence[str]) -> np.ndarray:
        """Return whether a contact force acts on each link, of shape (envs, links)."""

    @abstractmethod
    def set_joints(self, env_index: int, angles: dict[str, float]) -> None:
        """Set the named joints' positions, and zero their speeds."""

    @abstractmethod
    def place(self, env_index: int, position: Any, orientation: Any) -> None:
        """Set a free base's position and quaternion (x, y, z, w), and zero its velocity."""

    @abstractmethod
    def push(self, env_index: int, velocity: np.ndarray) -> None:
        """Add to a free base's linear velocity."""

    @abstractmethod
    def render_robot(self, env_index: int, view: View, size: tuple[int, int] = PICTURE) -> np.ndarray:
        """Render one environment as an RGB image. `view` is the camera's position and its target."""

    @abstractmethod
    def show(self, view: View) -> None:
        """Draw the first environment in the window, in real time."""

    @abstractmethod
    def close(self) -> None: ...

    def _check_speeds(self, speeds: np.ndarray) -> None:
        """Raise a `TrainingError` if a speed is not a number, or is beyond any robot's."""
        if not np.abs(speeds).max(initial=0) < _DIVERGED_SPEED:
            raise self._instability()

    def _instability(self) -> TrainingError:
        return TrainingError(
            f"The simulation of {self._scene.robot.path.name} became unstable. "
            "Lower its motors' strength, or give it more substeps."
        )
