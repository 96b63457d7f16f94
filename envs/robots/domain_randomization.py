"""What differs by chance between episodes: the robot, its delay, pushes, and its sensors' noise."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from curvrl.envs.robots.engines.base import Engine
from curvrl.errors import UserError, require, require_choice

_VARIED = ("mass", "friction", "strength", "delay")


class DomainRandomizer:
    """Each world draws from generators of its own, and only when it steps or restarts.

    So no result depends on which worlds share a process, and no draw takes from the task's generator.

    Attributes:
        drawn: each world's present value of whatever is randomised.
        strengths: a column of factors for the motors' torques, once they vary.
    """

    def __init__(self, count: int, seconds: float) -> None:
        self._count = count
        self._seconds = seconds
        self._generators = [np.random.default_rng() for _ in range(count)]
        self._ranges: dict[str, tuple[float, float]] = {}
        self._pushes: tuple[float, float] | None = None
        self._noise = np.zeros((count, 0))
        self._used = 0
        self._queue: np.ndarray | None = None  # the latest targets, the newest first
        self._has_varied = False
        self.strengths: np.ndarray | None = None
        self.drawn = {"mass": np.ones(count), "friction": np.full(count, np.nan), "strength": np.ones(count)}
        self.drawn["delay"] = np.zeros(count, int)

    def set_ranges(self, randomise: Any) -> None:
        require(isinstance(randomise, Mapping), f"randomise must be a dict of ranges, not {randomise!r}.")
        ranges = {}
        for name, given in randomise.items():
            require_choice("key of randomise", name, _VARIED)
            try:
                low, high = np.broadcast_to(np.asarray(given, float), 2).tolist()
            except (TypeError, ValueError):
                raise UserError(f"randomise[{name!r}] must be a number, or the lowest and the highest.") from None
            is_possible = (low >= 0 if name in ("friction", "delay") else low > 0) and low <= high < np.inf
            require(is_possible, f"randomise[{name!r}] must rise, and be above 0, but is {given}.")
            require(name != "delay" or low % 1 == high % 1 == 0, f"A delay is in whole steps, not {given}.")
            ranges[name] = low, high
        self._ranges = ranges
        self._has_varied |= bool(ranges)

    def set_pushes(self, pushes: Any) -> None:
        is_whole = isinstance(pushes, Mapping) and set(pushes) == {"every", "speed"}
        is_sound = is_whole and all(isinstance(own, int | float) and 0 <= own < np.inf for own in pushes.values())
        example = '{"every": 4, "speed": 0.5}'
        require(
            not pushes or (is_sound and pushes["every"]), f"pushes must be as {example}, in s and m/s, not {pushes}."
        )
        self._pushes = (self._seconds / pushes["every"], pushes["speed"]) if pushes else None

    def seed(self, world: int, seed: int) -> None:
        self._generators[world] = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0,)))

    def restart(self, world: int, engine: Engine) -> None:
        random = self._generators[world]
        if self._has_varied:
            values: dict[str, Any] = {"mass": 1.0, "friction": None, "strength": 1.0, "delay": 0}
            for name, (low, high) in sorted(self._ranges.items()):
                values[name] = (
                    random.integers(int(low), int(high) + 1) if name == "delay" else random.uniform(low, high)
                )
            for name, value in values.items():
                self.drawn[name][world] = np.nan if value is None else value
            self.strengths = self.drawn["strength"][:, None]
            engine.vary(world, values["mass"], values["friction"], values["strength"])
        if self._noise.size:
            random.standard_normal(out=self._noise[world])
        self._used = 0

    @property
    def has_delay(self) -> bool:
        return self._queue is not None or "delay" in self._ranges

    def await_actions(self, world: int, targets: np.ndarray) -> None:
        """Say what the motors do until a world's first action reaches them."""
        depth = self.drawn["delay"][world] + 1
        if self._queue is None:
            self._queue = np.zeros((1, self._count, len(targets)))
        if depth > len(self._queue):
            self._queue = np.pad(self._queue, ((0, depth - len(self._queue)), (0, 0), (0, 0)))
        self._queue[:, world] = targets

    def delayed(self, targets: np.ndarray) -> np.ndarray:
        if self._queue is None:
            return targets
        self._queue[1:] = self._queue[:-1]
        self._queue[0] = targets
        return self._queue[self.drawn["delay"], np.arange(self._count)]

    def step(self, engine: Engine) -> None:
        """Push the robots whose turn it is, and draw the next readings' noise."""
        if self._pushes is not None:
            share, speed = self._pushes
            for world, random in enumerate(self._generators):
                if random.random() < share:
                    size = speed * np.sqrt(random.random())
                    heading = random.uniform(0, 2 * np.pi)
                    engine.push(world, size * np.array([np.cos(heading), np.sin(heading), 0]))
        if self._noise.size:
            for random, row in zip(self._generators, self._noise, strict=True):
                random.standard_normal(out=row)
        self._used = 0

    def rewind(self) -> None:
        """Give the same noise again: a world is also observed when another one restarts."""
        self._used = 0

    def noise(self, width: int) -> np.ndarray:
        start = self._used
        self._used = self._used + width
        if (lacking := self._used - self._noise.shape[1]) > 0:
            self._noise = np.hstack([self._noise, [random.standard_normal(lacking) for random in self._generators]])
        return self._noise[:, start : self._used]
