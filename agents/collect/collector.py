"""Playing a rollout. Whether the workers play it alone or someone watches each step, it is the same rollout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from curvrl.agents.collect.torch_actor import TorchActor
from curvrl.agents.exploration.noise import Noise
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.schedule import Schedule
from curvrl.envs.pool.rollout import Plan, Recording, Rollout
from curvrl.envs.pool.spaces import ActionParts
from curvrl.envs.pool.vec_env import ShardedVecEnv
from curvrl.envs.worlds.batches import each, require_finite


class Moment(NamedTuple):
    """One step of all worlds, raw. A watcher may edit its rewards and infos."""

    observations: Any
    state: np.ndarray
    sampled: np.ndarray
    log_probs: np.ndarray
    taken: Any
    following: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


#: Gives False to stop.
Watcher = Callable[[Moment], bool]


def has_masks(env: VecEnv, parts: ActionParts) -> bool:
    return bool(parts.n_logits) and env.has_attr("action_masks")


class Collector:
    """Our own worlds begin each rollout with the actor of the last, so that they need not wait for the update."""

    def __init__(self, env: VecEnv, observations: Any, policy: Policy) -> None:
        require_finite("observation", observations)
        self.env, self.observations, self._noise = env, each(np.array, observations), Noise()
        self._state = np.zeros((env.num_envs, policy.state_size), np.float32)
        self._is_masked = has_masks(env, policy.parts)
        self._ahead: Plan | None = None
        self._resets = getattr(env, "interruptions", 0)

    def collect(
        self,
        policy: Policy,
        schedule: Schedule,
        steps: int,
        noted: tuple[str, ...] | None,
        random: np.random.Generator,
        is_last: bool,
        watcher: Watcher | None,
    ) -> Rollout | None:
        """None if the watcher stops it."""
        env = self.env
        recipe = schedule.recipe
        actor = (
            policy.copy_actor()
            if policy.plain
            else TorchActor(policy, recipe.sde_sample_freq, int(random.integers(2**32)))
        )

        def plan(count: int) -> Plan:
            noise = self._noise.draw(policy.parts, (count, env.num_envs), schedule, random)
            return Plan(actor, noise, noted)

        if not isinstance(env, ShardedVecEnv):
            return self._step_through(plan(steps), watcher)
        if recipe.stagger and (env.time_limit or 0) > steps:
            env.stagger()
        head = self._ahead
        self._ahead = None
        if env.interruptions != self._resets or (head and len(head.noise) >= steps):  # someone has used the worlds
            head, self._resets, self.observations = None, env.interruptions, env.observations()
        rest = plan(steps - len(head.noise) if head else steps)
        if policy.plain and not is_last and (count := int((recipe.overlap or 0) * steps)):
            self._ahead = plan(count)
        if policy.plain and watcher is None:
            return self._after(env.play(self._state, head, rest, self._ahead))
        if head is None:
            return self._step_through(rest, watcher)
        first = (
            self._retell(env.play(self._state, head), watcher) if env.is_ahead else self._step_through(head, watcher)
        )
        second = first and self._step_through(rest, watcher)
        return first and second and first.followed_by(second)

    def _step_through(self, plan: Plan, watcher: Watcher | None) -> Rollout | None:
        env, recording = self.env, Recording(plan, self.observations, self._state)
        inner = env.unwrapped
        is_ours = isinstance(env, ShardedVecEnv)
        for _ in range(len(plan.noise)):
            legal = None
            state = recording.state
            if self._is_masked:
                legal = inner.action_masks() if isinstance(inner, ShardedVecEnv) else env.env_method("action_masks")
            taken = plan.actor.parts.listed(recording.act(legal))
            following, rewards, dones, infos = env.play_step(taken) if is_ours else env.step(taken)  # type: ignore[attr-defined]
            # An environment may reuse its arrays, and some give no infos until an episode ends.
            following = each(np.array, following)
            rewards = np.array(rewards, np.float32)
            dones = np.array(dones, bool)
            infos = [dict(info) for info in infos] if len(infos) == len(dones) else [{} for _ in dones]
            require_finite("reward", rewards)
            require_finite(
                "observation", [following, *(infos[own].get("terminal_observation", 0) for own in dones.nonzero()[0])]
            )
            acted = recording.observations[-1], state, recording.sampled[-1]
            if watcher and not watcher(
                Moment(*acted, recording.last_log_probs(), taken, following, rewards, dones, infos)
            ):
                return None
            idle = [info.get("idle") is True for info in infos] if getattr(inner, "can_idle", False) else None
            recording.add(following, rewards, dones, dict(enumerate(infos)), idle)
        return self._after(recording.rollout())

    def _retell(self, rollout: Rollout, watcher: Watcher | None) -> Rollout | None:
        """Steps that the workers played before anyone watched. Of their infos, only the episodes' last are known."""
        endings = {ending[:2]: ending[2] for ending in rollout.endings}
        parts = ActionParts(self.env.action_space)
        for step, dones in enumerate(rollout.dones if watcher else ()):
            before, following = (each(lambda part, at=at: part[at], rollout.observations) for at in (step, step + 1))
            acted = rollout.states[step], rollout.actions[step], rollout.log_probs[step]
            infos = [endings.get((step, world), {}) for world in range(len(dones))]
            taken = parts.listed(parts.actions(rollout.actions[step]))
            if watcher and not watcher(Moment(before, *acted, taken, following, rollout.rewards[step], dones, infos)):
                return None
        return self._after(rollout)

    def _after(self, rollout: Rollout) -> Rollout:
        self.observations = rollout.last_observations
        self._state = rollout.last_state
        return rollout
