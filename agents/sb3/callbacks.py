"""Calls SB3's callbacks for the steps of a rollout, without changing how the rollout is played."""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from curvrl.agents.collect.collector import StepRecord
from curvrl.agents.policy.policy import Policy
from curvrl.envs.worlds.batches import map_arrays

# These callbacks depend only on the step count, so they can be called after the rollout. The last is rl-zoo3's.
_STEP_COUNT_CALLBACKS = (
    *("CheckpointCallback", "LogEveryNTimesteps", "ProgressBarCallback", "EvalCallback", "MaskableEvalCallback"),
    *(
        "EveryNTimesteps",
        "StopTrainingOnNoModelImprovement",
        "StopTrainingOnRewardThreshold",
        "SaveVecNormalizeCallback",
    ),
)
_LONGEST_EPISODE = 2000  # steps. Episodes up to this length, or to a longer time limit, are shown uncut.


def walk_callbacks(callback: BaseCallback | None) -> Iterator[Any]:
    """Yield `callback` and all callbacks nested in it, except lists and empty wrappers."""
    if type(callback) is callbacks.CallbackList:
        for child in callback.callbacks:
            yield from walk_callbacks(child)
    elif isinstance(callback, callbacks.EventCallback):
        yield callback
        for name in ("callback", "callback_on_new_best"):
            yield from walk_callbacks(getattr(callback, name, None))
    elif callback is not None and getattr(callback, "callback", True) is not None:  # SB3 wraps None in ConvertCallback
        yield callback


def step_reader(callback: BaseCallback | None) -> str | None:
    """Return the name of a callback that may read single steps, if any. `needs_each_step = False` opts one out."""
    for member in walk_callbacks(callback):
        function = member.callback if type(member) is callbacks.ConvertCallback else type(member)
        name = getattr(function, "__name__", "function")
        if name not in _STEP_COUNT_CALLBACKS and getattr(
            member, "needs_each_step", getattr(function, "needs_each_step", True)
        ):
            return name
    return None


def may_edit(callback: BaseCallback) -> bool:
    """Whether any callback, other than SB3's step-counting ones and ours, could edit the buffer or the policy."""
    return any(
        type(member).__name__ not in _STEP_COUNT_CALLBACKS and not type(member).__module__.startswith("curvrl.")
        for member in walk_callbacks(callback)
    )


def step_locals(policy: Policy, step_record: StepRecord) -> dict[str, Any]:
    """Return one step as the local variables of SB3's `collect_rollouts`, which callbacks read from `locals`."""
    vec_normalize = policy.vec_normalize
    device = policy.network.device
    sampled, log_probs = policy.in_env_units(step_record.sampled, step_record.log_probs)
    infos = [
        info | {"terminal_observation": policy.wrapped_obs(info["terminal_observation"])}
        if vec_normalize and "terminal_observation" in info
        else info
        for info in step_record.infos
    ]
    return {
        "obs_tensor": policy.tensors(step_record.observations),
        "actions": sampled.reshape(-1, *policy.network.action_space.shape or ()).astype(
            policy.network.action_space.dtype
        ),
        "values": torch.as_tensor(policy.values(step_record.observations, step_record.state)[:, None], device=device),
        "log_probs": torch.as_tensor(log_probs, dtype=torch.float32, device=device),
        "clipped_actions": step_record.taken,
        "new_obs": map_arrays(np.copy, policy.wrapped_obs(step_record.next_observations)),
        "rewards": step_record.rewards.copy()
        if vec_normalize is None
        else vec_normalize.normalize_reward(step_record.rewards),
        "dones": step_record.dones.copy(),
        "infos": infos,
    }


class CallbackDriver:
    """Calls the callbacks' `on_step`, and advances the agent's `num_timesteps` as it does.

    The batch of environments made from an id counts as one environment. A callback that reads `locals` (a "reader") is
    shown the batch's episodes one after another, since a sum over an episode would be wrong in any other order. Each
    environment's steps therefore wait in a queue, and reach the readers late.
    """

    def __init__(self, agent: BaseAlgorithm, callback: BaseCallback, n_envs: int, time_limit: int | None) -> None:
        self._agent = agent
        self._callback = callback
        self._calls_per_step = n_envs // agent.n_envs
        members = _flatten(callback) if self._calls_per_step > 1 else []
        self._readers = [
            member for member in members if step_reader(member) and any(map(_reads_locals, walk_callbacks(member)))
        ]
        self._others = [member for member in members if member not in self._readers]
        self._queues: list[deque[dict[str, Any]]] = [deque() for _ in range(n_envs)]
        self._current_env = 0
        self._shown_timesteps = agent.num_timesteps
        self._shows_at_once = False
        self._max_queued = n_envs * max(time_limit or 0, _LONGEST_EPISODE)
        self._has_no_callbacks = not list(walk_callbacks(callback))

    def count(self, steps: int) -> bool:
        """Call `on_step` for `steps` steps of all environments, without updating `locals`. Return False to stop."""
        agent = self._agent
        callback = self._callback
        if self._has_no_callbacks:
            agent.num_timesteps += steps * self._calls_per_step * agent.n_envs
            return True
        for _ in range(steps * self._calls_per_step):
            agent.num_timesteps += agent.n_envs
            if not callback.on_step():
                return False
        return True

    def show(self, batch_locals: dict[str, Any], shared_locals: dict[str, Any], is_last: bool) -> bool:
        """Show one step of all environments, and return False to stop. Edits to rewards end up in `batch_locals`."""
        agent = self._agent
        callback = self._callback
        if self._calls_per_step == 1:
            callback.update_locals(batch_locals | shared_locals)
            return self.count(1)
        for env_index, queue in enumerate(self._queues):
            env_locals = {
                name: map_arrays(lambda part, at=env_index: part[at : at + 1], value)
                for name, value in batch_locals.items()
            }
            env_locals |= shared_locals
            callback.update_locals(env_locals)
            agent.num_timesteps += 1
            if not all([other.on_step() for other in self._others]):  # noqa: C419  # each is called, as in SB3
                return False
            if self._readers:
                queue.append(env_locals)
        if type(callback) is callbacks.CallbackList:  # its members were called directly
            callback.n_calls += self._calls_per_step
        num_timesteps = agent.num_timesteps
        if should_continue := self._show_queued(is_last):
            agent.num_timesteps = num_timesteps
        return should_continue

    def _show_queued(self, is_last: bool) -> bool:
        """Show the readers one environment's queued steps until its episode ends, then the longest queue's."""
        queues = self._queues
        while any(queues):
            if not (queue := queues[self._current_env]):
                if not self._shows_at_once:
                    break
                self._current_env = max(range(len(queues)), key=lambda env_index: len(queues[env_index]))
                continue
            env_locals = queue.popleft()
            is_mid_episode = not (queue or self._shows_at_once or env_locals["dones"][0])
            # The readers cannot wait for the rest of this episode, so show it to them as truncated.
            if is_mid_episode and (is_last or sum(map(len, queues)) > self._max_queued):
                truncation_info = {
                    "TimeLimit.truncated": True,
                    "terminal_observation": map_arrays(lambda part: part[0], env_locals["new_obs"]),
                }
                env_locals |= {"dones": np.ones(1, bool), "infos": [env_locals["infos"][0] | truncation_info]}
            self._shown_timesteps = self._agent.num_timesteps = self._shown_timesteps + 1
            reward = env_locals["rewards"].copy()
            self._callback.update_locals(env_locals)
            if not all([reader.on_step() for reader in self._readers]):  # noqa: C419
                return False
            # A reader that edits rewards must get each step at once, or its edits would come too late.
            self._shows_at_once |= bool(env_locals["rewards"] != reward)
            if env_locals["dones"][0]:
                self._current_env = max(range(len(queues)), key=lambda env_index: len(queues[env_index]))
        return True


def _flatten(callback: BaseCallback) -> list[BaseCallback]:
    """Return the callbacks inside nested `CallbackList`s."""
    if type(callback) is callbacks.CallbackList:
        return [member for child in callback.callbacks for member in _flatten(child)]
    return [callback]


def _reads_locals(callback: BaseCallback) -> bool:
    """Whether the bytecode of the callback's methods, apart from those of SB3's base classes, mentions `locals`."""
    classes = [cls for cls in type(callback).__mro__ if cls not in callbacks.EventCallback.__mro__]
    codes = [method.__code__ for cls in classes for method in vars(cls).values() if inspect.isfunction(method)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return any("locals" in code.co_names for code in codes)
