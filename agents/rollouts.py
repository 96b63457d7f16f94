"""Whole rollouts collected inside the workers, and the test of when they stand in for SB3's loop."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from torch import Tensor, nn

from curvrl.agents.networks import actor_mlp
from curvrl.curvature.mlp import MLP
from curvrl.envs.actor import Actor
from curvrl.envs.shard import Rollout, require_finite
from curvrl.envs.vec_env import ShardedVecEnv

# These act on the step count alone, so they can be told of a rollout's steps after it.
_COUNTING_CALLBACKS = (
    callbacks.CheckpointCallback,
    callbacks.LogEveryNTimesteps,
    callbacks.ProgressBarCallback,
    callbacks.StopTrainingOnNoModelImprovement,
    callbacks.StopTrainingOnRewardThreshold,
)


def needs_each_step(callback: callbacks.BaseCallback | None) -> bool:
    """Whether a callback may look at single steps. One that does not can say so: `needs_each_step = False`."""
    if callback is None or type(callback) in _COUNTING_CALLBACKS:
        return False
    if type(callback) is callbacks.CallbackList:
        return any(map(needs_each_step, callback.callbacks))
    if type(callback) is callbacks.ConvertCallback:
        return callback.callback is not None
    if type(callback) is callbacks.EvalCallback:
        return needs_each_step(callback.callback) or needs_each_step(callback.callback_on_new_best)
    if type(callback) is callbacks.EveryNTimesteps:
        return needs_each_step(callback.callback)
    return getattr(callback, "needs_each_step", True)


class FiniteEnv(VecEnvWrapper):
    """Stops SB3's step-by-step loop at the first value that is not finite."""

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        require_finite("reward", rewards)
        require_finite("observation", [observations, *(info.get("terminal_observation", 0) for info in infos)])
        return observations, rewards, dones, infos


@dataclass
class WholeRollout:
    """One rollout, during which the observation statistics stand still. They catch up after it."""

    env: ShardedVecEnv
    normaliser: VecNormalize | None
    policy: ActorCriticPolicy
    actor: Actor

    @staticmethod
    def plan(env: VecEnv, policy: ActorCriticPolicy) -> "WholeRollout | None":
        """None where the environment or the policy needs the step-by-step loop."""
        normaliser = env if type(env) is VecNormalize else None
        inner = env if normaliser is None else normaliser.venv
        mlp = actor_mlp(policy)
        if mlp is None or not isinstance(inner, ShardedVecEnv):
            return None
        if not isinstance(env.action_space, spaces.Box | spaces.Discrete):
            return None
        return WholeRollout(inner, normaliser, policy, _copy_actor(policy, mlp, normaliser))

    def start(self, steps: int, random: np.random.Generator) -> None:
        shape = (steps, self.env.num_envs, len(self.actor.layers[-1][1]))
        if self.actor.bounds is None:
            noise = random.gumbel(size=shape)  # the largest of logits plus this is a draw from their softmax
        else:
            noise = random.standard_normal(shape) * np.exp(_array(self.policy.log_std))
        self.env.rollout_async(self.actor, noise.astype(np.float32))

    @torch.no_grad()
    def finish(self, buffer: RolloutBuffer, episode_starts: np.ndarray) -> tuple[Rollout, np.ndarray]:
        """Fill `buffer` as SB3's loop would. Returns the raw samples and the observation to go on from."""
        rollout = self.env.rollout_wait()
        shape = rollout.rewards.shape
        seen = self.actor.normalise(rollout.observations)
        buffer.reset()
        buffer.observations[:] = seen[:-1]
        buffer.actions[:] = rollout.actions.reshape(buffer.actions.shape)
        buffer.episode_starts[0], buffer.episode_starts[1:] = episode_starts, rollout.dones[:-1]
        buffer.rewards[:] = self._update_normaliser(rollout)

        values, log_probs, _ = self.policy.evaluate_actions(
            self._tensor(seen[:-1]).flatten(0, 1), self._tensor(rollout.actions).flatten(0, 1)
        )
        buffer.values[:], buffer.log_probs[:] = (_array(values).reshape(shape), _array(log_probs).reshape(shape))
        cut_short = [ending for ending in rollout.endings if ending[2]["TimeLimit.truncated"]]
        if cut_short:
            steps, worlds, infos = zip(*cut_short, strict=True)
            final = self.actor.normalise(np.array([info["terminal_observation"] for info in infos]))
            future = _array(self.policy.predict_values(self._tensor(final)))[:, 0]
            buffer.rewards[steps, worlds] += buffer.gamma * future
        buffer.pos, buffer.full = buffer.buffer_size, True
        buffer.compute_returns_and_advantage(self.policy.predict_values(self._tensor(seen[-1])), rollout.dones[-1])
        return rollout, seen[-1]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.policy.device)

    def _update_normaliser(self, rollout: Rollout) -> np.ndarray:
        """Let the statistics catch up, and return the rewards as they scale them."""
        normaliser = self.normaliser
        if normaliser is None:
            return rollout.rewards
        normaliser.old_obs, normaliser.old_reward = rollout.observations[-1], rollout.rewards[-1]
        if normaliser.training:
            if normaliser.norm_obs:
                assert not isinstance(normaliser.obs_rms, dict)
                normaliser.obs_rms.update(np.concatenate(rollout.observations[1:], dtype=float))
            returns = np.empty_like(rollout.rewards)
            for step, (rewards, dones) in enumerate(zip(rollout.rewards, rollout.dones, strict=True)):
                returns[step] = normaliser.returns * normaliser.gamma + rewards
                normaliser.returns = returns[step] * ~dones
            normaliser.ret_rms.update(returns.ravel())
        return normaliser.normalize_reward(rollout.rewards)


def _copy_actor(policy: ActorCriticPolicy, mlp: MLP, normaliser: VecNormalize | None) -> Actor:
    values = [_array(parameter) for parameter in mlp.layout.parameters]
    layers = [(np.ascontiguousarray(values[weight].T), values[bias]) for weight, bias in mlp.layers]
    space = policy.action_space
    bounds = (space.low, space.high) if isinstance(space, spaces.Box) else None
    if normaliser is None or not normaliser.norm_obs:
        return Actor(layers, mlp.activation is nn.ReLU, 0.0, 1.0, np.inf, bounds)
    assert not isinstance(normaliser.obs_rms, dict)
    mean, std = normaliser.obs_rms.mean, np.sqrt(normaliser.obs_rms.var + normaliser.epsilon)
    return Actor(layers, mlp.activation is nn.ReLU, mean, std, normaliser.clip_obs, bounds)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)
