"""The two ways to collect: whole rollouts by a NumPy copy of the actor, or step by step as SB3 does."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from curvrl.agents.collection import has_masks, peel
from curvrl.agents.networks import copy_actor
from curvrl.agents.noise import Draws, Noise
from curvrl.agents.policy import Policy
from curvrl.agents.recipe import Recipe
from curvrl.envs.pool.actor import Actor
from curvrl.envs.pool.shard import STAGGERED, Rollout
from curvrl.envs.pool.vec_env import ShardedVecEnv
from curvrl.envs.worlds.batches import each, join, require_finite

#: A rollout, and the log-probabilities that its actions had, where they are known.
Collected = tuple[Rollout, np.ndarray | None]


class Collector:
    def __init__(self) -> None:
        self._noise = Noise()
        self._ahead: Draws | None = None

    def start_whole(
        self,
        env: VecEnv,
        policy: Policy,
        recipe: Recipe,
        first: Any,
        steps: int,
        random: np.random.Generator,
        is_last: bool,
    ) -> Callable[[], Collected]:
        """Begin a rollout from the observations `first`, and return what waits for it.

        Our worlds then play the start of the next with the same actor, so that they do not wait for the update.
        """
        (layers, inner), actor = peel(env), copy_actor(policy)

        def draw(count: int) -> Draws:
            return self._noise.draw(policy, (count, env.num_envs), recipe.noise_correlation or 0, random)

        if not isinstance(inner, ShardedVecEnv):
            added, log_probs = draw(steps)
            return lambda: (_monitored(_step_through(inner, policy, actor, first, added), layers), log_probs)

        if recipe.stagger and (inner.time_limit or 0) > steps:
            inner.stagger()
        head = self._ahead
        if head is None or inner.ahead is not head.added or len(head.added) >= steps:
            head = None
        added, log_probs = draw(steps - len(head.added) if head else steps)
        if head and log_probs is not None:
            log_probs = join([head.log_probs, log_probs])
        count = 0 if is_last else int((recipe.overlap or 0) * steps)
        self._ahead = draw(count) if count else None
        inner.rollout_async(actor, added, self._ahead.added if self._ahead else None, goes_on=head is not None)
        return lambda: (_monitored(inner.rollout_wait(), layers), log_probs)

    def collect_steps(
        self,
        env: VecEnv,
        policy: Policy,
        recipe: Recipe,
        rollout_buffer: RolloutBuffer,
        last_obs: Any,
        episode_starts: np.ndarray,
        on_step: Callable[[dict[str, Any]], bool],
    ) -> Collected | None:
        """SB3's loop, with its names for callbacks to read. Gives None if it is stopped."""
        network, outer, sde_sample_freq = policy.network, policy.outer, recipe.sde_sample_freq
        record = _Record(env, policy, last_obs if outer is None else outer.get_original_obs())
        for n_steps in range(rollout_buffer.buffer_size):
            if network.use_sde and (n_steps % sde_sample_freq if sde_sample_freq > 0 else n_steps) == 0:
                network.reset_noise(env.num_envs)
            with torch.no_grad():
                obs_tensor, action_masks = policy.inputs(last_obs), record.masks()
                if action_masks is None:
                    sampled, values, log_probs = network(obs_tensor)
                    sampled, log_probs = self._noise.correlate(
                        network, sampled, log_probs, recipe.noise_correlation or 0
                    )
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


def is_ahead(env: VecEnv) -> bool:
    """Whether the worlds have gone on from the last observations that they gave."""
    return isinstance(inner := peel(env)[1], ShardedVecEnv) and inner.ahead is not None


def _step_through(env: VecEnv, policy: Policy, actor: Actor, first: Any, noise: np.ndarray) -> Rollout:
    record = _Record(env, policy, first if policy.outer is None else policy.outer.get_original_obs())
    for row in noise:
        masks = record.masks()
        sampled, taken = actor.act(record.observations[-1], row, None if masks is None else masks.numpy(force=True))
        record.add(sampled, *env.step(taken))
    return record.rollout()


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
                infos = [endings.get((step, world), {}) for world in range(len(dones))]
                given_up = np.array([STAGGERED in info for info in infos])
                result = (None, rewards[step], dones & ~given_up, infos)
                layer.venv = SimpleNamespace(step_wait=lambda result=result: result)  # type: ignore[assignment]
                infos = layer.step_wait()[3]
                layer.episode_returns[given_up] = layer.episode_lengths[given_up] = 0
                endings.update({(step, world): infos[world] for world in dones.nonzero()[0].tolist()})
        finally:
            layer.venv = inner
    return rollout._replace(endings=[(*place, info) for place, info in endings.items()])
