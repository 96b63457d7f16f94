"""Telling callbacks of a rollout's steps, in a way that changes nothing of the rollout."""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from curvrl.agents.collect.collector import Moment
from curvrl.agents.policy.policy import Policy
from curvrl.envs.worlds.batches import each

# These act on the step count alone, so they can be told of a rollout's steps after it. The last is rl-zoo3's.
_COUNTING = (
    *("CheckpointCallback", "LogEveryNTimesteps", "ProgressBarCallback", "EvalCallback", "MaskableEvalCallback"),
    *(
        "EveryNTimesteps",
        "StopTrainingOnNoModelImprovement",
        "StopTrainingOnRewardThreshold",
        "SaveVecNormalizeCallback",
    ),
)
_LONGEST_EPISODE = 2000  # that is shown whole where no time limit says more


def family(callback: BaseCallback | None) -> Iterator[Any]:
    """It and all beneath it that do something themselves."""
    if type(callback) is callbacks.CallbackList:
        for child in callback.callbacks:
            yield from family(child)
    elif (callback is not None and getattr(callback, "callback", True) is not None) or isinstance(
        callback, callbacks.EventCallback
    ):
        yield callback
        for name in ("callback", "callback_on_new_best") if isinstance(callback, callbacks.EventCallback) else ():
            yield from family(getattr(callback, name, None))


def step_reader(callback: BaseCallback | None) -> str | None:
    """The name of a callback that may look at single steps. One that does not can say so: `needs_each_step = False`."""
    for own in family(callback):
        function = own.callback if type(own) is callbacks.ConvertCallback else type(own)
        name = getattr(function, "__name__", "function")
        if name not in _COUNTING and getattr(own, "needs_each_step", getattr(function, "needs_each_step", True)):
            return name
    return None


def may_edit(callback: BaseCallback) -> bool:
    """Whether anything but SB3's own callbacks and ours can get at the buffer or the policy."""
    return any(
        type(own).__name__ not in _COUNTING and not type(own).__module__.startswith("curvrl.")
        for own in family(callback)
    )


def step_locals(policy: Policy, moment: Moment) -> dict[str, Any]:
    """The names of SB3's own loop."""
    outer = policy.vec_normalize
    device = policy.network.device
    sampled, log_probs = policy.shown(moment.sampled, moment.log_probs)
    infos = [
        info | {"terminal_observation": policy.seen(info["terminal_observation"])}
        if outer and "terminal_observation" in info
        else info
        for info in moment.infos
    ]
    return {
        "obs_tensor": policy.tensors(moment.observations),
        "actions": sampled.reshape(-1, *policy.network.action_space.shape or ()).astype(
            policy.network.action_space.dtype
        ),
        "values": torch.as_tensor(policy.values(moment.observations, moment.state)[:, None], device=device),
        "log_probs": torch.as_tensor(log_probs, dtype=torch.float32, device=device),
        "clipped_actions": moment.taken,
        "new_obs": each(np.copy, policy.seen(moment.following)),
        "rewards": moment.rewards.copy() if outer is None else outer.normalize_reward(moment.rewards),
        "dones": moment.dones.copy(),
        "infos": infos,
    }


class Narrator:
    """Calls `on_step`, and counts the agent's steps as it does.

    The worlds behind an id count as one environment. A callback that reads `locals` is shown their episodes one after
    another, and so some steps late, since a sum over an episode would be wrong in any other order.
    """

    def __init__(self, agent: BaseAlgorithm, callback: BaseCallback, worlds: int, time_limit: int | None) -> None:
        self._agent = agent
        self._callback = callback
        self._calls = worlds // agent.n_envs
        members = _members(callback) if self._calls > 1 else []
        self._readers = [own for own in members if step_reader(own) and any(map(_reads_locals, family(own)))]
        self._others = [own for own in members if own not in self._readers]
        self._queues: list[deque[dict[str, Any]]] = [deque() for _ in range(worlds)]
        self._world = 0
        self._shown = agent.num_timesteps
        self._is_in_turn = False
        self._most_waiting = worlds * max(time_limit or 0, _LONGEST_EPISODE)
        self._is_silent = not list(family(callback))

    def count(self, steps: int) -> bool:
        """Steps of all worlds, of which nothing is shown."""
        agent = self._agent
        callback = self._callback
        if self._is_silent:
            agent.num_timesteps += steps * self._calls * agent.n_envs
            return True
        for _ in range(steps * self._calls):
            agent.num_timesteps += agent.n_envs
            if not callback.on_step():
                return False
        return True

    def show(self, names: dict[str, Any], shared: dict[str, Any], is_last: bool) -> bool:
        """One step of all worlds. A callback's edits to the rewards end up in `names`."""
        agent = self._agent
        callback = self._callback
        if self._calls == 1:
            callback.update_locals(names | shared)
            return self.count(1)
        for world, queue in enumerate(self._queues):
            own = {
                name: each(lambda part, at=world: part[at : at + 1], value) for name, value in names.items()
            } | shared
            callback.update_locals(own)
            agent.num_timesteps += 1
            if not all([other.on_step() for other in self._others]):  # noqa: C419  # each is called, as in SB3
                return False
            if self._readers:
                queue.append(own)
        callback.n_calls += self._calls * (type(callback) is callbacks.CallbackList)
        counted = agent.num_timesteps
        if goes_on := self._show_waiting(is_last):
            agent.num_timesteps = counted
        return goes_on

    def _show_waiting(self, is_last: bool) -> bool:
        queues = self._queues
        while any(queues):
            if not (queue := queues[self._world]):
                if not self._is_in_turn:
                    break
                self._world = max(range(len(queues)), key=lambda world: len(queues[world]))
                continue
            names = queue.popleft()
            if not (queue or self._is_in_turn or names["dones"][0]) and (
                is_last or sum(map(len, queues)) > self._most_waiting
            ):
                last = {
                    "TimeLimit.truncated": True,
                    "terminal_observation": each(lambda part: part[0], names["new_obs"]),
                }
                names |= {"dones": np.ones(1, bool), "infos": [names["infos"][0] | last]}
            self._shown = self._agent.num_timesteps = self._shown + 1
            reward = names["rewards"].copy()
            self._callback.update_locals(names)
            if not all([reader.on_step() for reader in self._readers]):  # noqa: C419
                return False
            self._is_in_turn |= bool(names["rewards"] != reward)  # an edit has to come in time
            if names["dones"][0]:
                self._world = max(range(len(queues)), key=lambda world: len(queues[world]))
        return True


def _members(callback: BaseCallback) -> list[BaseCallback]:
    return (
        [own for child in callback.callbacks for own in _members(child)]
        if type(callback) is callbacks.CallbackList
        else [callback]
    )


def _reads_locals(callback: BaseCallback) -> bool:
    kinds = [kind for kind in type(callback).__mro__ if kind not in callbacks.EventCallback.__mro__]
    codes = [own.__code__ for kind in kinds for own in vars(kind).values() if inspect.isfunction(own)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return any("locals" in code.co_names for code in codes)
