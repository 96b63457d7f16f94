"""The two ways to collect: whole rollouts by a NumPy copy of the actor, or step by step as SB3 does."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from curvrl.agents.collection import has_masks, peel
from curvrl.agents.networks import copy_actor
from curvrl.agents.policy import Policy
from curvrl.envs.batches import each
from curvrl.envs.shard import Rollout, require_finite
from curvrl.envs.vec_env import ShardedVecEnv


def start_whole(
    env: VecEnv, policy: Policy, first: Any, steps: int, random: np.random.Generator
) -> Callable[[], Rollout]:
    """Begin a rollout from the observations `first`, and return what waits for it."""
    layers, inner = peel(env)
    actor, space = copy_actor(policy), policy.action_space
    shape = (steps, env.num_envs, len(actor.layers[-1][1]))
    if actor.is_squashed:
        noise = random.standard_normal((*shape[:2], shape[2] // 2))
    elif isinstance(space, spaces.Box):
        noise = random.standard_normal(shape) * policy.network.log_std.exp().numpy(force=True)
    else:  # the largest of logits plus Gumbel noise is a draw from their softmax
        noise = random.gumbel(size=shape) if actor.sizes else random.logistic(size=shape)
    noise = noise.astype(np.float32)
    if isinstance(inner, ShardedVecEnv):
        inner.rollout_async(actor, noise)
        return lambda: _monitored(inner.rollout_wait(), layers)

    def collect() -> Rollout:
        record = _Record(inner, policy, first if policy.outer is None else policy.outer.get_original_obs())
        for row in noise:
            masks = record.masks()
            sampled, taken = actor.act(record.observations[-1], row, None if masks is None else masks.numpy(force=True))
            record.add(sampled, *inner.step(taken))
        return _monitored(record.rollout(), layers)

    return collect


def collect_steps(
    env: VecEnv,
    policy: Policy,
    rollout_buffer: RolloutBuffer,
    last_obs: Any,
    episode_starts: np.ndarray,
    sde_sample_freq: int,
    on_step: Callable[[dict[str, Any]], bool],
) -> tuple[Rollout, np.ndarray] | None:
    """SB3's loop, with its names for callbacks to read. Also gives the log-probabilities, or None if it is stopped."""
    network, outer = policy.network, policy.outer
    record = _Record(env, policy, last_obs if outer is None else outer.get_original_obs())
    for n_steps in range(rollout_buffer.buffer_size):
        if network.use_sde and (n_steps % sde_sample_freq if sde_sample_freq > 0 else n_steps) == 0:
            network.reset_noise(env.num_envs)
        with torch.no_grad():
            obs_tensor, action_masks = policy.inputs(last_obs), record.masks()
            if action_masks is None:
                sampled, values, log_probs = network(obs_tensor)
            else:
                sampled = policy.choose(obs_tensor, action_masks)
                values, log_probs = policy.evaluate(obs_tensor, sampled, action_masks)
        actions = sampled.numpy(force=True)
        clipped_actions = policy.in_units(actions)
        new_obs, rewards, dones, infos = env.step(clipped_actions)
        shown = rewards.copy()
        if not on_step(locals()):
            return None
        rollout_buffer.add(last_obs, actions, rewards, episode_starts, values, log_probs)
        rewards = rollout_buffer.rewards[n_steps]  # as a callback or a subclass of the buffer has left them
        if outer is None:
            record.add(actions, new_obs, rewards, dones, infos)
        else:
            edit = outer.unnormalize_reward(rewards - shown)
            raw_infos = [_with_raw_ending(info, outer) for info in infos]
            record.add(actions, outer.get_original_obs(), outer.get_original_reward() + edit, dones, raw_infos)
        last_obs, episode_starts = new_obs, dones
    return record.rollout(), rollout_buffer.log_probs.copy()


def last(rollout: Rollout) -> Any:
    return each(lambda part: part[-1], rollout.observations)


class _Record:
    """The raw steps of any VecEnv, on their way to being a rollout."""

    def __init__(self, env: VecEnv, policy: Policy, first: Any) -> None:
        self._env, self._policy, self.observations = env, policy, [first]
        self._masks: list[np.ndarray] | None = [] if has_masks(env, policy.action_space) else None
        self._can_idle = getattr(env.unwrapped, "can_idle", False)
        self._rows: list[tuple[Any, ...]] = []
        self._endings: list[tuple[int, int, dict[str, Any]]] = []

    def masks(self) -> torch.Tensor | None:
        if self._masks is None:
            return None
        inner = self._env.unwrapped
        given = inner.action_masks() if isinstance(inner, ShardedVecEnv) else self._env.env_method("action_masks")
        masks = self._policy.masks(given, self._env.num_envs)
        self._masks.append(masks.numpy(force=True).copy())
        return masks

    def add(self, actions: np.ndarray, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> None:
        require_finite("reward", rewards)
        require_finite("observation", observations)
        for world, info in enumerate(infos):
            if dones[world] or "episode" in info:
                require_finite("observation", info.get("terminal_observation", 0))
                self._endings.append((len(self._rows), world, dict(info)))
        self.observations.append(each(np.array, observations))  # an environment may reuse its arrays
        self._rows.append(
            (
                actions,
                np.array(rewards),
                np.array(dones, bool),
                [self._can_idle and info.get("idle") is True for info in infos],
            )
        )

    def rollout(self) -> Rollout:
        actions, rewards, dones, idle = (np.array(column) for column in zip(*self._rows, strict=True))
        observations = each(lambda *steps: np.stack(steps), *self.observations)
        masks = None if self._masks is None else np.array(self._masks)
        return Rollout(observations, actions, rewards, dones, self._endings, idle, masks)


def _with_raw_ending(info: dict[str, Any], outer: VecNormalize) -> dict[str, Any]:
    final = info.get("terminal_observation")
    return info if final is None else {**info, "terminal_observation": outer.unnormalize_obs(final)}


def _monitored(rollout: Rollout, layers: list[VecMonitor | VecNormalize]) -> Rollout:
    """Play the rollout to each VecMonitor, which then counts and writes its episodes as usual."""
    rewards, endings = rollout.rewards, {(step, world): info for step, world, info in rollout.endings}
    for layer in layers:
        if isinstance(layer, VecNormalize):
            rewards = layer.normalize_reward(rewards)
            continue
        inner = layer.venv
        try:
            for step, dones in enumerate(rollout.dones):
                result = (None, rewards[step], dones, [endings.get((step, world), {}) for world in range(len(dones))])
                layer.venv = SimpleNamespace(step_wait=lambda result=result: result)  # type: ignore[assignment]
                infos = layer.step_wait()[3]
                endings.update({(step, world): infos[world] for world in dones.nonzero()[0].tolist()})
        finally:
            layer.venv = inner
    return rollout._replace(endings=[(*place, info) for place, info in endings.items()])
