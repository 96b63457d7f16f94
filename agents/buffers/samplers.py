"""Runs of steps from the store, and the returns along them."""

import math
from typing import NamedTuple

import numpy as np
import torch

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.envs.worlds.batches import each
from curvrl.errors import TrainingError

_WINDOW = 64  # steps through which a memory's gradient flows
_MOST_DRAWS = 200


class Runs(NamedTuple):
    """Time by run. `after` are the rows of the outcomes, and equal `rows` where those are no steps."""

    rows: np.ndarray
    after: np.ndarray

    @staticmethod
    def of(buffer: ReplayBuffer, rows: np.ndarray) -> "Runs":
        return Runs(rows, buffer.after(rows))

    @property
    def is_step(self) -> np.ndarray:
        return self.after > self.rows

    @property
    def goes_on(self) -> np.ndarray:
        """Whether the run's next entry is this episode's next step."""
        linked = np.zeros(self.rows.shape, bool)
        linked[:-1] = (self.after[:-1] == self.rows[1:]) & self.is_step[1:]
        return linked


def steps(buffer: ReplayBuffer, count: int, recency: float, rng: np.random.Generator) -> np.ndarray:
    """Rows of transitions, whose age as a share of the buffer is a uniform draw to the power `recency`."""
    rows = np.zeros(0, int)
    sampled = len(buffer) - buffer.outdated
    for _ in range(_MOST_DRAWS):
        drawn = buffer.total - 1 - (sampled * rng.random(count + count // 8 + 8) ** recency).astype(int)
        rows = np.concatenate([rows, drawn[buffer.usable_after(drawn) > drawn]])
        if len(rows) >= count:
            return rows[:count]
    raise TrainingError(
        "Hardly any transition can be replayed, since the action masks after a time limit are unknown. "
        "Make the environments with curvrl.envs.make_vec_env, which asks for them."
    )


def windows(buffer: ReplayBuffer, count: int, length: int, recency: float, rng: np.random.Generator) -> Runs:
    """Runs of up to `length` that stay within their episodes, with `count` transitions or a few more in all."""
    chains: list[np.ndarray] = []
    transitions = 0
    while transitions < count:
        missing = count - transitions
        chain = [steps(buffer, missing // length + 1 + count // (16 * length), recency, rng)]
        for _ in range(length):
            following = buffer.usable_after(chain[-1])
            if not chains and 3 * np.count_nonzero(following > chain[-1]) < len(following):
                length = len(chain) - 1  # the rest would be mostly padding, which costs as much as transitions do
                break
            chain.append(following)
        chains.append(np.array(chain))
        transitions += int(np.count_nonzero(np.diff(chains[-1], axis=0)))
    rows = np.hstack(chains)
    return Runs(rows[:-1], rows[1:])


def actor_batch(
    policy: Policy, buffer: ReplayBuffer, runs: Runs, stride: int = 1
) -> tuple[Inputs, tuple[np.ndarray, ...]]:
    """The actor's inputs, and the step and the world of each sample that they give."""
    if not policy.state_size:
        places = tuple(own[::stride] for own in runs.is_step.nonzero())
        return policy.inputs(
            buffer.read("observations", runs.rows[places]), buffer.read("masks", runs.rows[places])
        ), places
    steps, worlds = runs.rows.shape
    count = math.ceil(steps / _WINDOW)
    times = np.arange(count * math.ceil(steps / count)).reshape(count, -1).repeat(worlds, 0)
    at = np.minimum(times, steps - 1), np.broadcast_to(np.tile(np.arange(worlds), count)[:, None], times.shape)
    rows = runs.rows[at]
    is_sample = runs.is_step[at] & (times < steps)
    starts = ~np.roll(runs.goes_on, 1, 0)[at]
    starts[:, 0] = False  # the stored state is already blank at an episode's start
    seen = each(
        lambda part: part.view(*rows.shape, *part.shape[1:]), policy.tensors(buffer.read("observations", rows.ravel()))
    )
    rest = buffer.read("masks", rows), buffer.read("states", rows[:, 0]), starts, is_sample
    tensors = (None if own is None else torch.as_tensor(own, device=policy.network.device) for own in rest)
    return Inputs._make([seen, *tensors]), tuple(own[is_sample] for own in at)


def traced(errors: np.ndarray, traces: np.ndarray) -> np.ndarray:
    """Each entry of `errors` plus its trace times the next result, in place."""
    for step in reversed(range(len(errors) - 1)):
        errors[step] += traces[step] * errors[step + 1]
    return errors
