"""Sampling of transitions and sequences from the replay buffer, and the discounted sums along them."""

import math
from typing import NamedTuple

import numpy as np
import torch

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import TrainingError

_BPTT_STEPS = 64  # the most steps of backpropagation through time, for a recurrent policy
_MAX_DRAWS = 200


class RowSequences(NamedTuple):
    """Sequences of consecutive transitions, as `(time, batch)` arrays of the buffer's row numbers.

    Attributes:
        after: the rows of the next observations. They equal `rows` where those are no transitions.
    """

    rows: np.ndarray
    after: np.ndarray

    @staticmethod
    def of(buffer: ReplayBuffer, rows: np.ndarray) -> "RowSequences":
        return RowSequences(rows, buffer.after(rows))

    @property
    def is_transition(self) -> np.ndarray:
        """Whether each entry is a transition."""
        return self.after > self.rows

    @property
    def goes_on(self) -> np.ndarray:
        """Whether the run's next entry is this episode's next step."""
        linked = np.zeros(self.rows.shape, bool)
        linked[:-1] = (self.after[:-1] == self.rows[1:]) & self.is_transition[1:]
        return linked


def steps(buffer: ReplayBuffer, count: int, recency: float, rng: np.random.Generator) -> np.ndarray:
    """Sample the rows of `count` transitions. A row's age, as a share of the buffer, is `uniform ** recency`."""
    rows = np.zeros(0, int)
    n_candidates = len(buffer) - buffer.outdated
    for _ in range(_MAX_DRAWS):
        n_draws = count + count // 8 + 8  # with spares, since some rows are no transitions
        ages = (n_candidates * rng.random(n_draws) ** recency).astype(int)
        drawn = buffer.total - 1 - ages
        rows = np.concatenate([rows, drawn[buffer.usable_after(drawn) > drawn]])
        if len(rows) >= count:
            return rows[:count]
    raise TrainingError(
        "Hardly any transition can be replayed, since the action masks after a time limit are unknown. "
        "Make the environments with curvrl.envs.make_vec_env, which asks for them."
    )


def windows(buffer: ReplayBuffer, count: int, length: int, recency: float, rng: np.random.Generator) -> RowSequences:
    """Sample runs of up to `length` steps within an episode, with `count` transitions or a few more in all."""
    chains: list[np.ndarray] = []
    transitions = 0
    while transitions < count:
        missing = count - transitions
        chain = [steps(buffer, missing // length + 1 + count // (16 * length), recency, rng)]
        for _ in range(length):
            next_rows = buffer.usable_after(chain[-1])
            if not chains and 3 * np.count_nonzero(next_rows > chain[-1]) < len(next_rows):
                length = len(chain) - 1  # the rest would be mostly padding, which costs as much as transitions do
                break
            chain.append(next_rows)
        chains.append(np.array(chain))
        transitions += int(np.count_nonzero(np.diff(chains[-1], axis=0)))
    rows = np.hstack(chains)
    return RowSequences(rows[:-1], rows[1:])


def chunks(
    buffer: ReplayBuffer, count: int, length: int, burn_in: int, recency: float, rng: np.random.Generator
) -> tuple[RowSequences, np.ndarray]:
    """Sample sequences for a recurrent network, and say which entries are to be trained on: `count` or a few more.

    A sequence starts at each multiple of `length` steps of an episode, and has up to `burn_in + length` steps. It is
    trained on after its burn-in, which one at the episode's start does not have. So each transition is trained on in
    one sequence, and is as likely as any other of its age, however long its episode is.
    """
    chains = []
    are_trained = []
    n_trained = 0
    for _ in range(_MAX_DRAWS):
        rows = steps(buffer, count - n_trained + 4 * length, recency, rng)
        chain = [rows[buffer.read("ages", rows) % length == 0]]
        for _ in range(burn_in + length):
            chain.append(buffer.usable_after(chain[-1]))
        is_past_burn_in = (np.arange(burn_in + length) >= burn_in)[:, None] | (buffer.read("ages", chain[0]) == 0)
        is_trained = (np.diff(chain, axis=0) > 0) & is_past_burn_in
        chains.append(np.array(chain)[:, is_trained.any(0)])
        are_trained.append(is_trained[:, is_trained.any(0)])
        n_trained += int(is_trained.sum())
        if n_trained >= count:
            break
    if not n_trained:
        raise TrainingError("The replay buffer holds no sequence for a recurrent policy. Raise replay_size.")
    is_trained = np.hstack(are_trained)
    batch = int(np.searchsorted(is_trained.sum(0).cumsum(), count)) + 1
    time = int(is_trained[:, :batch].nonzero()[0].max()) + 1
    rows = np.hstack(chains)[: time + 1, :batch]
    return RowSequences(rows[:-1], rows[1:]), is_trained[:time, :batch]


def actor_batch(
    policy: Policy, buffer: ReplayBuffer, runs: RowSequences, stride: int = 1, like: RowSequences | None = None
) -> tuple[Inputs, tuple[np.ndarray, ...]]:
    """The actor's inputs for `runs`, and the time and environment indices of the samples that they give.

    A recurrent policy gets `(windows, time)` inputs, each window with the hidden state stored at its start. The
    windows are as long as they would be for `like`, so that rollouts of different lengths can be joined.
    """
    if not policy.state_size:
        indices = tuple(axis[::stride] for axis in runs.is_transition.nonzero())
        rows = runs.rows[indices]
        return policy.inputs(buffer.read("observations", rows), buffer.read("masks", rows)), indices
    n_steps, n_envs = runs.rows.shape
    usual_steps = len((like or runs).rows)
    window_length = math.ceil(usual_steps / math.ceil(usual_steps / _BPTT_STEPS))
    windows_per_env = math.ceil(n_steps / window_length)
    times = np.arange(windows_per_env * window_length).reshape(windows_per_env, -1).repeat(n_envs, 0)
    envs = np.broadcast_to(np.tile(np.arange(n_envs), windows_per_env)[:, None], times.shape)
    grid = np.minimum(times, n_steps - 1), envs  # the last window is padded with its last step
    rows = runs.rows[grid]
    is_sample = runs.is_transition[grid] & (times < n_steps)
    starts = ~np.roll(runs.goes_on, 1, 0)[grid]
    starts[:, 0] = False  # the stored hidden state is already zero at an episode's start
    flat_obs = policy.tensors(buffer.read("observations", rows.ravel()))
    obs = map_arrays(lambda part: part.view(*rows.shape, *part.shape[1:]), flat_obs)
    arrays = buffer.read("masks", rows), buffer.read("states", rows[:, 0]), starts, is_sample
    tensors = (None if array is None else torch.as_tensor(array, device=policy.network.device) for array in arrays)
    return Inputs._make([obs, *tensors]), tuple(axis[is_sample] for axis in grid)


def discounted_backward_sum(errors: np.ndarray, traces: np.ndarray) -> np.ndarray:
    """Accumulate backward in time, in place: `errors[t] += traces[t] * errors[t + 1]`."""
    for step in reversed(range(len(errors) - 1)):
        errors[step] += traces[step] * errors[step + 1]
    return errors
