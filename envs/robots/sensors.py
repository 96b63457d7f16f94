"""The methods with which a task reads and sets its robots' state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.domain_randomization import DomainRandomizer
from curvrl.envs.robots.engines.base import Engine, Scene
from curvrl.envs.robots.engines.bullet_engine import BulletEngine
from curvrl.envs.robots.files.frames import from_quaternions
from curvrl.errors import UserError, require


class Sensors:
    """The sensors of `RobotWorlds`, as a mixin. All but the last few work in both engines."""

    count: int
    _scene: Scene
    _engine: Engine
    _randomizer: DomainRandomizer
    _age: np.ndarray
    _recent_actions: tuple[np.ndarray, np.ndarray]

    @property
    def angles(self) -> np.ndarray:
        """The driven joints' positions, of shape (count, joints)."""
        return self._engine.joint_states()[0]

    @property
    def speeds(self) -> np.ndarray:
        """The driven joints' speeds, of shape (count, joints)."""
        return self._engine.joint_states()[1]

    def rest_angles(self) -> np.ndarray:
        """The driven joints' rest pose, of shape (joints,)."""
        return self._scene.motors.rest_pose.copy()

    def position(self, link: str | None = None) -> np.ndarray:
        """The position of a link's frame, by default the base's, of shape (count, 3)."""
        return self._engine.pose(link)[:, :3]

    def orientation(self, link: str | None = None) -> np.ndarray:
        """A link's orientation as a quaternion (x, y, z, w), of shape (count, 4)."""
        return self._engine.pose(link)[:, 3:]

    def velocity(self, link: str | None = None) -> np.ndarray:
        """A link's linear and angular velocity along the global axes, of shape (count, 6)."""
        return self._engine.velocity(link)

    def local_velocity(self, link: str | None = None) -> np.ndarray:
        """A link's linear and angular velocity along its own axes, of shape (count, 6)."""
        rotations = from_quaternions(self._engine.pose(link)[:, 3:])
        return (self._engine.velocity(link).reshape(-1, 2, 3) @ rotations).reshape(-1, 6)

    def gravity(self, link: str | None = None) -> np.ndarray:
        """The direction of gravity along a link's own axes, of shape (count, 3). It is (0, 0, -1) when upright."""
        return -from_quaternions(self._engine.pose(link)[:, 3:])[:, 2]

    def contacts(self, *links: str) -> np.ndarray:
        """Whether anything pressed on each link at the end of the last step, of shape (count, links)."""
        require(links and all(isinstance(link, str) for link in links), "contacts takes links' names, one an argument.")
        return self._engine.contacts(links) & (self._age > 0)[:, None]

    def last_action(self, before: int = 0) -> np.ndarray:
        """The latest action, or with `before=1` the previous one, clipped to [-1, 1]. It is 0 if there is none yet."""
        require(before in (0, 1), f"The last two actions are kept, so before must be 0 or 1, not {before}.")
        return np.minimum(np.maximum(self._recent_actions[before], -1), 1) * (self._age > before)[:, None]

    def noisy(self, readings: np.ndarray, deviation: Any) -> np.ndarray:
        """Add Gaussian noise of standard deviation `deviation`. The noise is new at each step and in each call."""
        shape = np.shape(readings)
        require(shape[:1] == (self.count,), f"noisy takes a row for each world, not the shape {shape}.")
        return readings + deviation * self._randomizer.noise(np.size(readings) // self.count).reshape(shape)

    def randomised(self, name: str) -> np.ndarray:
        """Each world's current value for a key of `randomise`, of shape (count,)."""
        require(
            name in self._randomizer.drawn,
            f"randomised takes one of {', '.join(self._randomizer.drawn)}, not {name!r}.",
        )
        return self._randomizer.drawn[name].copy()

    def set_angles(self, world: int, angles: Any) -> None:
        """Put the driven joints of one world at rest at these positions."""
        names = self._scene.motors.names
        require(len(angles) == len(names), f"Expected {len(names)} angles, got {len(angles)}.")
        angle_by_name = dict(zip(names, np.asarray(angles, float).tolist(), strict=True))
        self._engine.set_joints(
            world, self._scene.robot.with_followers(angle_by_name) if self._scene.motors.leads else angle_by_name
        )

    def place(self, world: int, position: Sequence[float], orientation: Sequence[float] = (0, 0, 0, 1)) -> None:
        """Put a free base at rest in this pose. In `start`, it is lifted out of the floor but not lowered onto it."""
        require(self._scene.robot.is_free, "Only a robot with a free base can be placed.")
        is_valid = np.shape(position) == (3,) and np.shape(orientation) == (4,) and np.any(orientation)
        require(is_valid, "place takes a position of 3 numbers and a quaternion of 4.")
        self._engine.place(world, position, np.divide(orientation, np.linalg.norm(orientation)))

    def push(self, world: int, velocity: Sequence[float]) -> None:
        """Add to a free robot's linear velocity, along the global axes."""
        require(self._scene.robot.is_free, "Only a robot with a free base can be pushed.")
        require(np.shape(velocity) == (3,), "push takes a velocity of 3 numbers.")
        self._engine.push(world, np.asarray(velocity, float))

    # Each of the following works in only one engine.

    @property
    def clients(self) -> list[int]:
        """Each world's PyBullet client id."""
        return self._bullet("clients").clients

    @property
    def body(self) -> int:
        """The robot's PyBullet body id, which is the same in every world."""
        return self._bullet("body").body

    def read(self, sensor: Callable[..., Sequence[float]], *arguments: Any) -> np.ndarray:
        """Return `sensor(client, *arguments)` as a row for each world. It is cached until the world changes."""
        return self._bullet("read").read(sensor, *arguments)

    def mujoco_batch(self) -> Any:
        """The `mujoco.batch.Batch` of the worlds, with its sensors at the current state."""
        is_mujoco = not isinstance(self._engine, BulletEngine)
        require(is_mujoco, f'{type(self).__name__} calls MuJoCo, so it needs engine = "mujoco".')
        return self._engine.shared_batch()  # type: ignore[attr-defined]

    def _bullet(self, name: str) -> BulletEngine:
        """Return the PyBullet engine, or raise an error that says that `name` needs it."""
        if not isinstance(self._engine, BulletEngine):
            raise UserError(f'{type(self).__name__} calls PyBullet through {name}, so it needs engine = "pybullet".')
        return self._engine
