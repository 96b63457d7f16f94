"""A PyBullet robot in many worlds, whose task is written in NumPy over all of them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from curvrl.envs.robots.bodies import Body, find_model
from curvrl.envs.robots.bullet import Client, check_render_mode, pybullet
from curvrl.envs.worlds import clients
from curvrl.envs.worlds.base import Info, Start, Step, Worlds
from curvrl.errors import require, require_choice

Sensor = Callable[..., Sequence[float]]


class RobotWorlds(Worlds):
    """Subclass it: name the `model`, and write `observe` and `reward`. Arrays have a row for each world.

    Attributes:
        model: a URDF or MJCF file: a path, or a name in `pybullet_data`.
        joints: the names of the driven joints; by default all that turn or slide. The others hang free.
        control: what an action, from -1 to 1, sets. A `position` spans the joint's limits.
        strength: the torque or velocity of a full action, for all joints or for each; by default the file's limit.
        step_seconds, substeps, solver_iterations: the physics of one step.
        load_flags: PyBullet's flags for loading the file.
        clients, body: the `physicsClientId` of each world, and the robot's id in all of them.
        limits: each driven joint's lowest and highest position.
    """

    model: str | Path
    joints: Sequence[str] | None = None
    control: Literal["torque", "velocity", "position"] = "torque"
    strength: Any = None
    fixed_base = False
    step_seconds = 1 / 60
    substeps = 4
    solver_iterations = 50
    load_flags = 0
    max_episode_steps: Any = 1000
    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(self, count: int, *, render_mode: str | None = None, max_episode_steps: int | None = None) -> None:
        check_render_mode(render_mode)
        require_choice("control", self.control, ("torque", "velocity", "position"))
        require(hasattr(self, "model"), f"{type(self).__name__} must name its model, a URDF or MJCF file.")
        limit = self.max_episode_steps if max_episode_steps is None else max_episode_steps
        require(limit >= 1, f"max_episode_steps must be at least 1, not {limit}.")
        self.count, self.render_mode, self.max_episode_steps = count, render_mode, np.full(count, limit)
        self.per_world = (*self.per_world, "max_episode_steps")
        self.metadata = {"render_fps": round(1 / self.step_seconds)} | self.metadata
        self._generators = [np.random.default_rng() for _ in range(count)]
        self._age = np.zeros(count, int)
        self._readings: dict[tuple[Sensor, tuple[Any, ...]], np.ndarray] = {}
        self._stale: set[int] = set()
        if clients.active is not None:
            clients.active.is_batch = True
        self._connections = [Client(render_mode == "human") for _ in range(count)]
        self.clients = [connection.id for connection in self._connections]
        try:
            self._saved = [self._load(client) for client in self.clients]
            self.body, self.limits = self._body.id, self._body.limits
            self.action_space = gym.spaces.Box(-1, 1, (len(self.limits),), np.float32)
            self.setup()
            for world in range(count):
                self._restart(world)
            shape = np.shape(self.observe())
            require(shape[:1] == (count,) and len(shape) > 1, f"observe must give a row for each world, not {shape}.")
        except BaseException:
            self.close()
            raise
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape[1:], np.float32)

    # What a task may write.

    def build(self, client: int) -> None:
        """Add a floor or other bodies to one world, before the robot is loaded. A reset puts them back."""

    def setup(self) -> None:
        """Make the task's own arrays, once the robots are loaded."""

    def start(self, world: int, random: np.random.Generator) -> None:
        """Vary the start of one world's episode."""

    @abstractmethod
    def observe(self) -> np.ndarray: ...

    @abstractmethod
    def reward(self, actions: np.ndarray) -> np.ndarray:
        """Called once a step, after `observe`."""

    def terminated(self) -> np.ndarray:
        return np.zeros(self.count, bool)

    def succeeded(self) -> np.ndarray | None:
        """Where given, it is the `is_success` of the episodes that end."""
        return None

    def camera(self, world: int) -> tuple[Sequence[float], Sequence[float]]:
        """Where the camera stands, and what it looks at."""
        x, y, _ = pybullet.getBasePositionAndOrientation(self.body, self.clients[world])[0]
        return (x + 1.5, y - 2.2, 1.5), (x, y, 0.5)

    # What a task may use.

    @property
    def angles(self) -> np.ndarray:
        return self.read(self._body.joint_states)[:, 0::2]

    @property
    def speeds(self) -> np.ndarray:
        return self.read(self._body.joint_states)[:, 1::2]

    def position(self, link: str | None = None) -> np.ndarray:
        """Of a link's frame, or with no name of the base's centre of mass."""
        return self.read(self._body.pose, self._body.link(link))[:, :3]

    def orientation(self, link: str | None = None) -> np.ndarray:
        """Quaternions, as x, y, z, w."""
        return self.read(self._body.pose, self._body.link(link))[:, 3:]

    def velocity(self, link: str | None = None) -> np.ndarray:
        """Linear, then angular."""
        return self.read(self._body.velocity, self._body.link(link))

    def read(self, sensor: Sensor, *arguments: Any) -> np.ndarray:
        """The numbers of `sensor(client, *arguments)` in each world. Once asked for, they are read at every step."""
        if self._stale:
            for key, old in self._readings.items():
                self._readings[key] = new = old.copy()
                for world in self._stale:
                    new[world] = key[0](self.clients[world], *key[1])
            self._stale.clear()
        readings = self._readings.get((sensor, arguments))
        if readings is None:
            require(len(self._readings) < 200, "Give read() a method or a named function, not a new one each time.")
            readings = self._readings[sensor, arguments] = self._read_all(sensor, arguments)
        return readings

    def set_angles(self, world: int, angles: Any) -> None:
        """Put the driven joints of one world at rest at these positions."""
        self._body.place(self.clients[world], angles)
        self._stale.add(world)

    # The worlds' side.

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        if seed is not None:
            self._generators[index] = np.random.default_rng(seed)
        return self.reset_ended([index])[index]

    def reset_ended(self, indices: list[int]) -> dict[int, Start]:
        for index in indices:
            self._restart(index)
        observations = np.array(self.observe(), np.float32)
        return {index: (observations[index], {}) for index in indices}

    def step(self, actions: np.ndarray) -> Step:
        actions = np.asarray(actions, float)
        drive, simulate = self._body.drive, pybullet.stepSimulation
        # One kind of call for all worlds, then the next: the code stays in the processor's cache.
        for client, targets in zip(self.clients, self._body.targets(actions), strict=True):
            drive(client, targets)
        for client in self.clients:
            simulate(client)
        self._readings = {key: self._read_all(*key) for key in self._readings}
        self._stale.clear()
        if self._connections[0].has_window:
            self._connections[0].show(*self.camera(0), self.step_seconds)
        self._age += 1
        step = Step(self.observe(), self.reward(actions), self.terminated(), self._age >= self.max_episode_steps)
        ended = np.logical_or(step.terminated, step.truncated).nonzero()[0].tolist()
        if ended and (succeeded := self.succeeded()) is not None:
            return step._replace(infos={world: {"is_success": bool(succeeded[world])} for world in ended})
        return step

    def render(self, index: int) -> np.ndarray | None:
        if self.render_mode == "human":
            return None
        return self._connections[index].photograph(*self.camera(index), (320, 240))

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _read_all(self, sensor: Sensor, arguments: tuple[Any, ...]) -> np.ndarray:
        return np.array([sensor(client, *arguments) for client in self.clients], float)

    def _load(self, client: int) -> int:
        pybullet.setGravity(0, 0, -9.8, client)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=self.step_seconds,
            numSolverIterations=self.solver_iterations,
            numSubSteps=self.substeps if self.substeps > 1 else 0,
            deterministicOverlappingPairs=1,
            physicsClientId=client,
        )
        pybullet.setAdditionalSearchPath(str(find_model("plane.urdf").parent), client)
        self.build(client)
        path = find_model(self.model)
        self._body = Body(client, path, self.joints, self.control, self.strength, self.fixed_base, self.load_flags)
        return pybullet.saveState(client)

    def _restart(self, world: int) -> None:
        pybullet.restoreState(self._saved[world], physicsClientId=self.clients[world])
        self._age[world] = 0
        self._stale.add(world)
        self.start(world, self._generators[world])
        self._stale.add(world)
