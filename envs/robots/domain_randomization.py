"""Domain randomisation: the robot's parameters, its action delay, random pushes and sensor noise."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from curvrl.envs.robots.engines.base import Engine
from curvrl.errors import UserError, require, require_choice

_PARAMETERS = ("mass", "friction", "strength", "delay")


class DomainRandomizer:
    """Draws the random parameters, delays, pushes and sensor noise of a batch of robots.

    Each environment has its own generator, and draws from it only when it steps or resets. So no result depends on
    which environments share a process, and the task's generator is not consumed.

    Attributes:
        drawn: the current value of each randomised parameter, of shape (envs,).
        strengths: factors for the motors' torques, of shape (envs, 1). None until something is randomised.
    """

    def __init__(self, count: int, seconds: float) -> None:
        self._count = count
        self._seconds = seconds
        self._generators = [np.random.default_rng() for _ in range(count)]
        self._ranges: dict[str, tuple[float, float]] = {}
        self._pushes: tuple[float, float] | None = None
        self._noise = np.zeros((count, 0))
        self._noise_cursor = 0
        self._queue: np.ndarray | None = None  # recent motor targets, newest first: (delay + 1, envs, actions)
        self._has_varied = False
        self.strengths: np.ndarray | None = None
        self.drawn = {"mass": np.ones(count), "friction": np.full(count, np.nan), "strength": np.ones(count)}
        self.drawn["delay"] = np.zeros(count, int)

    def set_ranges(self, randomise: Any) -> None:
        """Validate and store the `randomise` setting. It takes effect at each environment's next reset."""
        require(isinstance(randomise, Mapping), f"randomise must be a dict of ranges, not {randomise!r}.")
        ranges = {}
        for name, bounds in randomise.items():
            require_choice("key of randomise", name, _PARAMETERS)
            try:
                low, high = np.broadcast_to(np.asarray(bounds, float), 2).tolist()
            except (TypeError, ValueError):
                raise UserError(f"randomise[{name!r}] must be a number, or the lowest and the highest.") from None
            is_low_valid = low >= 0 if name in ("friction", "delay") else low > 0
            is_valid = is_low_valid and low <= high < np.inf
            require(is_valid, f"randomise[{name!r}] must go from low to high, and be above 0, but is {bounds}.")
            require(name != "delay" or low % 1 == high % 1 == 0, f"A delay is in whole steps, not {bounds}.")
            ranges[name] = low, high
        self._ranges = ranges
        self._has_varied |= bool(ranges)

    def set_pushes(self, pushes: Any) -> None:
        """Validate the `pushes` setting, and store it as a probability per step and a top speed."""
        has_keys = isinstance(pushes, Mapping) and set(pushes) == {"every", "speed"}
        is_valid = has_keys and all(isinstance(value, int | float) and 0 <= value < np.inf for value in pushes.values())
        example = '{"every": 4, "speed": 0.5}'
        require(
            not pushes or (is_valid and pushes["every"]), f"pushes must be as {example}, in s and m/s, not {pushes}."
        )
        self._pushes = (self._seconds / pushes["every"], pushes["speed"]) if pushes else None

    def seed(self, env_index: int, seed: int) -> None:
        self._generators[env_index] = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0,)))

    def restart(self, env_index: int, engine: Engine) -> None:
        """Draw one environment's parameters for a new episode, and apply them in the engine."""
        random = self._generators[env_index]
        if self._has_varied:
            values: dict[str, Any] = {"mass": 1.0, "friction": None, "strength": 1.0, "delay": 0}
            for name, (low, high) in sorted(self._ranges.items()):
                values[name] = (
                    random.integers(int(low), int(high) + 1) if name == "delay" else random.uniform(low, high)
                )
            for name, value in values.items():
                self.drawn[name][env_index] = np.nan if value is None else value
            self.strengths = self.drawn["strength"][:, None]
            engine.vary(env_index, values["mass"], values["friction"], values["strength"])
        if self._noise.size:
            random.standard_normal(out=self._noise[env_index])
        self._noise_cursor = 0

    @property
    def has_delay(self) -> bool:
        return self._queue is not None or "delay" in self._ranges

    def fill_delay_queue(self, env_index: int, targets: np.ndarray) -> None:
        """Fill one environment's delay queue with the targets that apply until its first action arrives."""
        depth = self.drawn["delay"][env_index] + 1
        if self._queue is None:
            self._queue = np.zeros((1, self._count, len(targets)))
        if depth > len(self._queue):
            self._queue = np.pad(self._queue, ((0, depth - len(self._queue)), (0, 0), (0, 0)))
        self._queue[:, env_index] = targets

    def delayed(self, targets: np.ndarray) -> np.ndarray:
        """Queue the new targets, of shape (envs, actions), and return those that are due after each one's delay."""
        if self._queue is None:
            return targets
        self._queue[1:] = self._queue[:-1]
        self._queue[0] = targets
        return self._queue[self.drawn["delay"], np.arange(self._count)]

    def step(self, engine: Engine) -> None:
        """Apply random pushes, and draw the sensor noise for the next observation."""
        if self._pushes is not None:
            probability, speed = self._pushes
            for env_index, random in enumerate(self._generators):
                if random.random() < probability:
                    magnitude = speed * np.sqrt(random.random())
                    heading = random.uniform(0, 2 * np.pi)
                    engine.push(env_index, magnitude * np.array([np.cos(heading), np.sin(heading), 0]))
        if self._noise.size:
            for random, row in zip(self._generators, self._noise, strict=True):
                random.standard_normal(out=row)
        self._noise_cursor = 0

    def rewind(self) -> None:
        """Make `noise` repeat its values, since all environments are observed again when one of them resets."""
        self._noise_cursor = 0

    def noise(self, width: int) -> np.ndarray:
        """Return the next `width` columns of this step's standard normal noise, of shape (envs, width)."""
        start = self._noise_cursor
        self._noise_cursor = self._noise_cursor + width
        if (missing := self._noise_cursor - self._noise.shape[1]) > 0:
            self._noise = np.hstack([self._noise, [random.standard_normal(missing) for random in self._generators]])
        return self._noise[:, start : self._noise_cursor]
