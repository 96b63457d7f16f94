"""Which way rollouts can be collected, given the environment, the policy and the callbacks."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from curvrl.agents.experience import is_plain
from curvrl.agents.networks import why_no_copy
from curvrl.agents.policy import Policy
from curvrl.envs.pool.vec_env import ShardedVecEnv

# These act on the step count alone, so they can be told of a rollout's steps after it.
_COUNTING_CALLBACKS = (
    callbacks.CheckpointCallback,
    callbacks.LogEveryNTimesteps,
    callbacks.ProgressBarCallback,
    callbacks.StopTrainingOnNoModelImprovement,
    callbacks.StopTrainingOnRewardThreshold,
)


@dataclass(frozen=True)
class Collection:
    """Which way collects, and why."""

    is_whole: bool
    reason: str

    def __str__(self) -> str:
        return self.reason

    @staticmethod
    def plan(env: VecEnv | None, policy: Policy, buffer: RolloutBuffer, reader: str | None) -> "Collection":
        """`env` is None for the agent's own worlds. `reader` names a callback that reads single steps."""
        reason = why_no_copy(policy.network)
        if reader:
            reason = f"the callback {reader} may read each one. If it does not, give it needs_each_step = False"
        elif not is_plain(buffer):
            reason = f"the rollout buffer is a {type(buffer).__name__}"
        if reason:
            return Collection(False, f"step by step, since {reason}")
        if env is None or isinstance(inner := peel(env)[1], ShardedVecEnv):
            return Collection(True, "whole rollouts in the workers, the fast path, since nothing needs single steps")
        return Collection(
            True,
            f"through your {type(inner).__name__}, one step at a time, since it is not from curvrl.envs.make_vec_env",
        )


def step_reader(callback: callbacks.BaseCallback | None) -> str | None:
    """The name of a callback that may look at single steps. One that does not can say so: `needs_each_step = False`."""
    kind, children = type(callback), []
    if callback is None or kind in _COUNTING_CALLBACKS or kind.__name__ == "SaveVecNormalizeCallback":  # rl-zoo3's
        return None
    if kind is callbacks.CallbackList:
        children = callback.callbacks  # type: ignore[attr-defined]
    elif kind in (callbacks.EvalCallback, callbacks.EveryNTimesteps) or kind.__name__ == "MaskableEvalCallback":
        children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    elif kind is callbacks.ConvertCallback:
        function = callback.callback  # type: ignore[attr-defined]
        return getattr(function, "__name__", "function") if getattr(function, "needs_each_step", function) else None
    elif getattr(callback, "needs_each_step", True):
        return kind.__name__
    return next(filter(None, map(step_reader, children)), None)


def has_masks(env: VecEnv, actions: spaces.Space) -> bool:
    return isinstance(actions, spaces.Discrete | spaces.MultiDiscrete) and env.has_attr("action_masks")


def peel(env: Any) -> tuple[list[VecMonitor | VecNormalize], VecEnv]:
    """The outer wrappers that can catch up after a rollout, innermost first, and what is under them."""
    layers: list[VecMonitor | VecNormalize] = []
    while type(env) is VecMonitor or (type(env) is VecNormalize and VecNormalize not in map(type, layers)):
        layers, env = [env, *layers], env.venv
    return layers, env
