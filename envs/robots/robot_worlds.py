"""The base class of robot tasks, which are written in NumPy over a batch of environments."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from curvrl.envs.robots.bullet import check_render_mode
from curvrl.envs.robots.domain_randomization import DomainRandomizer
from curvrl.envs.robots.engines.factory import make_engine
from curvrl.envs.robots.scene import make_scene, summary
from curvrl.envs.robots.sensors import Sensors
from curvrl.envs.robots.settings import Settings
from curvrl.envs.worlds.base import Info, Start, Step, Worlds
from curvrl.envs.worlds.batches import column, row
from curvrl.errors import require


class RobotWorlds(Settings, Sensors, Worlds):
    """The base class of a batched robot task. Set `model`, and write `observe` and `reward`.

    Arrays have a row for each world.

    Attributes:
        model: a URDF, xacro or MJCF file: a path, or a name in `pybullet_data`.
        xacro_args: the values of a xacro file's arguments, by name.
        engine: `pybullet` or `mujoco`; by default the first for URDF and the second for MJCF.
        floor: adds a floor, on which a free robot starts.
        joints: the names of the driven joints; by default those with actuators, or all that turn or slide.
        control: what an action, from -1 to 1, sets; by default an MJCF file's actuators, or else a torque.
        strength: the torque or velocity of a full action, or a servo's torque limit; by default the file's limit.
        stiffness, damping, reach: for `pd`, whose target is `rest_pose + reach * action`.
        rest_pose: where the joints start. As for the four above: one number, a list, or a dict by name or pattern.
        randomise: ranges of `mass`, `friction`, `strength` and `delay`, from which each episode draws.
        pushes: `every` so many seconds on average, the robot gains a velocity of up to `speed` along the floor.
        step_seconds, substeps: by default 1/60 and 4, or as near as an MJCF file's timestep allows. If `substeps`
            is unset, each is divided into as many physics steps as a trial of the robot shows it to need.
        solver_iterations, load_flags: PyBullet's number of solver iterations, by default as many as that trial
            needs, and its flags for loading the file.
        reader: with `pybullet`, PyBullet reads an MJCF file in its own way, as for the four benchmark robots.
        limits: each driven joint's lowest and highest position.
    """

    max_episode_steps: Any = 1000
    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        count: int,
        *,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        engine: Literal["pybullet", "mujoco"] | None = None,
        randomise: Mapping[str, Any] | None = None,
        pushes: Mapping[str, float] | None = None,
    ) -> None:
        check_render_mode(render_mode)
        require(hasattr(self, "model"), f"{type(self).__name__} must name its model, a URDF or MJCF file.")
        limit = self.max_episode_steps if max_episode_steps is None else max_episode_steps
        require(limit >= 1, f"max_episode_steps must be at least 1, not {limit}.")
        self.count = count
        self.render_mode = render_mode
        self.max_episode_steps = np.full(count, limit)
        self.per_world = (*self.per_world, "max_episode_steps")
        overrides = {"engine": engine, "randomise": randomise, "pushes": pushes}
        vars(self).update({name: value for name, value in overrides.items() if value is not None})
        name, self._scene = make_scene(self, builds=type(self).build is not RobotWorlds.build)
        scene = self._scene
        motors = self._scene.motors
        vars(self).update(engine=name, control=motors.control, step_seconds=scene.seconds, substeps=scene.substeps)
        vars(self).update(solver_iterations=scene.solver_iterations)
        self.metadata = {"render_fps": round(1 / scene.seconds)} | self.metadata | {"curvrl_robot": motors.describe()}
        self.limits = motors.limits.copy()
        self.action_space = gym.spaces.Box(-1, 1, motors.scale.shape, np.float32)
        self._generators = [np.random.default_rng() for _ in range(count)]
        self._age = np.zeros(count, int)
        self._recent_actions = (np.zeros((count, len(motors.scale))),) * 2
        self._term_sums: dict[str, np.ndarray] = {}
        self._randomizer = DomainRandomizer(count, scene.seconds)
        self._guard_settings()
        self._engine = make_engine(name, scene, pybullet_reader=bool(self.reader))
        try:
            self._engine.load(self.build)
            self.setup()
            for world in range(count):
                self._restart(world)
            self.observation_space = _infer_space(self._observe_again(), count)
        except BaseException:
            self.close()
            raise
        if scene.robot.doubts:
            warnings.warn(summary(scene.robot, scene.robot.doubts), stacklevel=2)

    # The methods that a task overrides.

    def build(self, client: int) -> None:
        """Add bodies to one PyBullet world, before the robot is loaded. A reset puts them back."""

    def setup(self) -> None:
        """Create the task's arrays. Called once, after the robots are loaded."""

    def start(self, world: int, random: np.random.Generator) -> None:
        """Randomise one world's initial state. Called at each of its resets."""

    @abstractmethod
    def observe(self) -> Any:
        """Return the observations: an array with a row for each world, or a dict of such arrays."""

    @abstractmethod
    def reward(self, actions: np.ndarray) -> Any:
        """Return the rewards: an array, or a dict of named terms, which are added up and logged.

        Called once a step, after `observe`.
        """

    def terminated(self) -> np.ndarray:
        """Return whether each world's episode has terminated. By default none does."""
        return np.zeros(self.count, bool)

    def succeeded(self) -> np.ndarray | None:
        """Return each world's success, which becomes `is_success` when its episode ends. By default there is none."""
        return None

    def camera(self, world: int) -> tuple[Sequence[float], Sequence[float]]:
        """Return the camera's position and the point that it looks at."""
        x, y, _ = self._engine.pose(None)[world, :3].tolist()
        return (x + 1.5, y - 2.2, 1.5), (x, y, 0.5)

    # The implementation of `Worlds`.

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        if seed is not None:
            self._generators[index] = np.random.default_rng(seed)
            self._randomizer.seed(index, seed)
        return self.reset_ended([index])[index]

    def reset_ended(self, indices: list[int]) -> dict[int, Start]:
        for index in indices:
            self._restart(index)
        observations = self._observe_again()
        return {index: (row(observations, index), {}) for index in indices}

    def step(self, actions: np.ndarray) -> Step:
        actions = np.array(actions, float)
        engine = self._engine
        motors = self._scene.motors
        randomizer = self._randomizer
        self._recent_actions = actions, self._recent_actions[0]
        targets = randomizer.delayed(motors.targets(actions))
        randomizer.step(engine)
        for _ in range(motors.updates):
            engine.advance(*motors.command(targets, engine.joint_states, randomizer.strengths))
        engine.end_step()
        if engine.has_window:
            engine.show(self.camera(0))
        self._age += 1
        observations = self.observe()
        rewards = self.reward(actions)
        rewards = self._add_up_terms(rewards) if isinstance(rewards, dict) else rewards
        step = Step(observations, rewards, self.terminated(), self._age >= self.max_episode_steps)
        ended = np.logical_or(step.terminated, step.truncated).nonzero()[0].tolist()
        return step._replace(infos=self._last_infos(ended)) if ended else step

    def render(self, index: int) -> np.ndarray | None:
        return None if self.render_mode == "human" else self._engine.render_robot(index, self.camera(index))

    def close(self) -> None:
        self._engine.close()

    def _restart(self, world: int) -> None:
        self._engine.restart(world)
        self._randomizer.restart(world, self._engine)
        self._age[world] = 0
        for sums in self._term_sums.values():
            sums[world] = 0
        self._is_starting = True
        try:
            self.start(world, self._generators[world])
        finally:
            self._is_starting = False
        self._engine.stand(world)
        if self._randomizer.has_delay:
            self._randomizer.fill_delay_queue(world, self._scene.motors.idle(self._engine.joint_states()[0][world]))

    def _observe_again(self) -> Any:
        """Observe outside a step, with the same sensor noise as the last observation."""
        self._randomizer.rewind()
        return _as_float32(self.observe())

    def _add_up_terms(self, terms: dict[str, Any]) -> np.ndarray:
        """Return the sum of the named reward terms, and add each to its episode total."""
        total = np.zeros(self.count)
        for name, term in terms.items():
            if np.shape(term) not in ((), total.shape):
                term = column(term, total.shape, float, f"reward {name!r}")
            if name not in self._term_sums:
                self._term_sums[name] = np.zeros(self.count)
            self._term_sums[name] += term
            total += term
        return total

    def _last_infos(self, ended: list[int]) -> dict[int, Info]:
        """Return the infos of the episodes that have just ended."""
        infos: dict[int, Info] = {world: {} for world in ended}
        succeeded = self.succeeded()
        for world, info in infos.items():
            if succeeded is not None:
                info["is_success"] = bool(succeeded[world])
            if self._term_sums:
                info["reward_terms"] = {str(name): float(sums[world]) for name, sums in self._term_sums.items()}
        return infos


def _as_float32(observations: Any) -> Any:
    """Convert observations to float32, except for uint8 images in a dict."""
    if not isinstance(observations, dict):
        return np.asarray(observations, np.float32)
    return {
        key: value if getattr(value, "dtype", None) == np.uint8 else _as_float32(value)
        for key, value in observations.items()
    }


def _infer_space(observations: Any, count: int, name: str = "observe") -> gym.Space:
    """Infer one environment's observation space from a batch of observations."""
    if isinstance(observations, dict):
        return gym.spaces.Dict(
            {key: _infer_space(value, count, f"observe's {key!r}") for key, value in observations.items()}
        )
    shape = observations.shape
    require(shape[:1] == (count,) and len(shape) > 1, f"{name} must give a row for each world, not {shape}.")
    low, high = (0, 255) if observations.dtype == np.uint8 else (-np.inf, np.inf)
    return gym.spaces.Box(low, high, shape[1:], observations.dtype)
