"""Collects rollouts. A rollout is the same whether the workers play it alone or a watcher sees each step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from curvrl.agents.collect.torch_actor import EncodingActor, TorchActor
from curvrl.agents.exploration.noise import Noise
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.rules import require_one_env
from curvrl.agents.recipe.schedule import Schedule
from curvrl.envs.multiagent.roster import rows_per_copy
from curvrl.envs.pool.actor import Actor
from curvrl.envs.pool.masks import MaskMethod, VecEnvMasks, mask_size, observes_mask
from curvrl.envs.pool.rollout import Plan, Recording, Rollout
from curvrl.envs.pool.spaces import ActionParts
from curvrl.envs.pool.vec_env import ShardedVecEnv
from curvrl.envs.worlds.batches import map_arrays, require_finite
from curvrl.envs.worlds.foreign import has_attr
from curvrl.errors import require

_PLANNED_STEPS = 256  # whose noise is drawn at once, where an episode's length is unknown
_LONGEST_EPISODE = 100_000  # steps after which an episode without a time limit is taken to be endless


class StepRecord(NamedTuple):
    """One raw step of all environments. A watcher may edit its rewards and infos.

    Attributes:
        state: a recurrent actor's hidden state before the step.
        sampled: the actions as the actor sampled them.
        taken: the actions as the environments got them.
    """

    observations: Any
    state: np.ndarray
    sampled: np.ndarray
    log_probs: np.ndarray
    taken: Any
    next_observations: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


#: Called after each step. Returns False to stop the rollout.
Watcher = Callable[[StepRecord], bool]


def has_masks(env: VecEnv, parts: ActionParts) -> bool:
    return bool(parts.mask_sizes) and has_attr(env, "action_masks")


def has_observed_masks(env: VecEnv) -> bool:
    """Whether the masks are the observation's `action_mask`. A method `action_masks()` goes before it."""
    if not observes_mask(env.observation_space, env.action_space):
        return False
    inner = env.unwrapped
    if isinstance(inner, ShardedVecEnv):
        return not inner.has_mask_method()
    has_our_method = isinstance(inner, DummyVecEnv) and inner.env_is_wrapped(MaskMethod)[0]
    return has_our_method or not has_attr(env, "action_masks")


class Collector:
    """Collects rollouts from one vector environment.

    A `ShardedVecEnv` plays the start of each rollout with the previous actor, so that it need not wait for the update.

    Attributes:
        is_deterministic: which of the last rollout's `(steps, envs)` were taken without noise.
        shards_may_act: whether a `ShardedVecEnv` may be left to play whole rollouts.
    """

    shards_may_act = True

    def __init__(self, env: VecEnv, observations: Any, policy: Policy, time_limit: int | None) -> None:
        require_finite("observation", observations)
        self.env = env
        self.observations = map_arrays(np.array, observations)
        self.is_deterministic = np.zeros((0, env.num_envs), bool)
        self._time_limit = time_limit
        self._noise = Noise(time_limit)
        self._state = np.zeros((env.num_envs, policy.state_size), np.float32)
        self.is_masked = has_masks(env, policy.parts)
        self._keyed_masks = None
        if mask_size(env.action_space) and not self.is_masked and not isinstance(env.unwrapped, ShardedVecEnv):
            self._keyed_masks = VecEnvMasks(env, observations)
            self.is_masked = self._keyed_masks.exist
        self._next_head: Plan | None = None
        self._interruptions = getattr(env, "interruptions", 0)

    def collect(
        self,
        policy: Policy,
        schedule: Schedule,
        steps: int,
        info_keys: tuple[str, ...] | None,
        rng: np.random.Generator,
        is_last: bool,
        watcher: Watcher | None,
    ) -> Rollout | None:
        """Collect `steps` steps from each environment. Returns None if the watcher stops the rollout.

        `info_keys` are the keys to keep of each step's info, or None for all.
        """
        env = self.env
        recipe = schedule.recipe
        plan = self._planner(policy, schedule, info_keys, rng)
        if not isinstance(env, ShardedVecEnv):
            whole = plan(steps)
            self.is_deterministic = _is_deterministic([whole])
            return self._step_through(whole, watcher)
        if recipe.stagger and (env.time_limit or 0) > steps:
            env.stagger()
        head = self._next_head  # this rollout's first steps, planned before the last update
        self._next_head = None
        if env.interruptions != self._interruptions or (head and len(head.noise) >= steps):
            head = None
            self._catch_up_with(env)
        rest = plan(steps - len(head.noise) if head else steps)
        self.is_deterministic = _is_deterministic([head, rest] if head else [rest])
        acts_in_shards = policy.plain and self.shards_may_act
        if acts_in_shards and not is_last and (count := int((recipe.overlap or 0) * steps)):
            self._next_head = plan(count)
        if acts_in_shards and watcher is None:
            return self._advance_past(env.collect_rollout(self._state, head, rest, self._next_head))
        if head is None:
            return self._step_through(rest, watcher)
        if env.has_prefetched:
            first = self._replay_to_watcher(env.collect_rollout(self._state, head), watcher)
        else:
            first = self._step_through(head, watcher)
        second = first and self._step_through(rest, watcher)
        return first and second and first.followed_by(second)

    def collect_episodes(
        self,
        policy: Policy,
        schedule: Schedule,
        least_steps: int,
        info_keys: tuple[str, ...] | None,
        rng: np.random.Generator,
        steps_left: int,
        watcher: Watcher | None,
    ) -> Rollout | None:
        """As `collect`, but whole episodes of a single environment, with at least `least_steps` steps in all.

        There are at least `episodes_per_update` of them, unless fewer use up the run's `steps_left`.
        """
        env = self.env
        require(rows_per_copy(env) == 1, "Updates between episodes do not suit several agents that move at once.")
        require_one_env(env.num_envs)
        if isinstance(env, ShardedVecEnv):
            self._next_head = None
            self._catch_up_with(env)
        plan = self._planner(policy, schedule, info_keys, rng)
        least_episodes = schedule.recipe.episodes_per_update or 1
        parts: list[Rollout] = []
        played: list[Plan] = []
        steps = episodes = episode_start = 0
        while True:
            next_plan = plan(min(self._time_limit or _PLANNED_STEPS, _PLANNED_STEPS))
            part = self._step_through(next_plan, watcher, stops_with_episode=True)
            if part is None:
                return None
            parts.append(part)
            played.append(next_plan._replace(noise=next_plan.noise[: len(part.dones)]))
            self._noise.take_back(len(next_plan.noise) - len(part.dones))
            steps += len(part.dones)
            if part.endings:
                episodes += 1
                episode_start = steps
                if steps >= least_steps and (episodes >= least_episodes or steps >= steps_left):
                    break
            require(
                self._time_limit is not None or steps - episode_start < _LONGEST_EPISODE,
                f"An episode has not ended in {_LONGEST_EPISODE:,} steps, and updates wait for its end. "
                "Give the environment a time limit: max_episode_steps, in gymnasium.make or --env-options.",
            )
        self.is_deterministic = _is_deterministic(played)
        return functools.reduce(Rollout.followed_by, parts)

    def transitions(self, rollout: Rollout) -> Rollout:
        """What there is to learn from, now that `rollout` has been collected. Call it once for each."""
        return rollout

    def _make_actor(self, policy: Policy, schedule: Schedule, rng: np.random.Generator) -> Actor | TorchActor:
        if policy.plain:
            return policy.copy_actor()
        if schedule.recipe.gradient == "pathwise":
            return EncodingActor(policy)
        return TorchActor(policy, schedule.recipe.sde_sample_freq, int(rng.integers(2**32)))

    def _planner(
        self, policy: Policy, schedule: Schedule, info_keys: tuple[str, ...] | None, rng: np.random.Generator
    ) -> Callable[[int], Plan]:
        """A function that plans so many further steps with the present actor."""
        actor = self._make_actor(policy, schedule, rng)

        def plan(count: int) -> Plan:
            noise = self._noise.draw(policy.parts, (count, self.env.num_envs), schedule, rng)
            return Plan(actor, noise, info_keys)

        return plan

    def _catch_up_with(self, env: ShardedVecEnv) -> None:
        """Go on from where the environments are now, since others may have stepped them."""
        self._interruptions = env.interruptions
        self.observations = env.observations()

    def _step_through(self, plan: Plan, watcher: Watcher | None, stops_with_episode: bool = False) -> Rollout | None:
        """Play a plan one step at a time from this process, and show each step to the watcher."""
        env = self.env
        recording = Recording(plan, self.observations, self._state)
        inner = env.unwrapped
        is_sharded = isinstance(env, ShardedVecEnv)
        for _ in range(len(plan.noise)):
            state = recording.state
            masks = self._masks() if self.is_masked else None
            actions = plan.actor.parts.listed(recording.act(masks))
            next_obs, rewards, dones, infos = env.collect_step(actions) if is_sharded else env.step(actions)  # type: ignore[attr-defined]
            # An environment may reuse its arrays, and some give no infos until an episode ends.
            next_obs = map_arrays(np.array, next_obs)
            rewards = np.array(rewards, np.float32)
            dones = np.array(dones, bool)
            infos = [dict(info) for info in infos] if len(infos) == len(dones) else [{} for _ in dones]
            require_finite("reward", rewards)
            terminal_obs = [infos[index].get("terminal_observation", 0) for index in dones.nonzero()[0]]
            require_finite("observation", [next_obs, *terminal_obs])
            if self._keyed_masks is not None:
                self._keyed_masks.note_step(next_obs, dones, infos)
            obs = recording.observations[-1]
            sampled = recording.sampled[-1]
            if watcher and not watcher(
                StepRecord(obs, state, sampled, recording.last_log_probs(), actions, next_obs, rewards, dones, infos)
            ):
                return None
            idle = [info.get("idle") is True for info in infos] if getattr(inner, "can_idle", False) else None
            recording.add(next_obs, rewards, dones, dict(enumerate(infos)), idle)
            if stops_with_episode and dones.any():
                break
        return self._advance_past(recording.rollout())

    def _masks(self) -> Any:
        if self._keyed_masks is not None:
            return self._keyed_masks.current()
        inner = self.env.unwrapped
        return inner.action_masks() if isinstance(inner, ShardedVecEnv) else self.env.env_method("action_masks")

    def _replay_to_watcher(self, rollout: Rollout, watcher: Watcher | None) -> Rollout | None:
        """Show the watcher steps that the workers have already played. Only an episode's last step has its info."""
        endings = {ending[:2]: ending[2] for ending in rollout.endings}
        parts = ActionParts(self.env.action_space)
        for step, dones in enumerate(rollout.dones if watcher else ()):
            obs, next_obs = (map_arrays(lambda part, at=at: part[at], rollout.observations) for at in (step, step + 1))
            actor_data = rollout.states[step], rollout.actions[step], rollout.log_probs[step]
            infos = [endings.get((step, env), {}) for env in range(len(dones))]
            actions = parts.listed(parts.actions(rollout.actions[step]))
            if watcher and not watcher(
                StepRecord(obs, *actor_data, actions, next_obs, rollout.rewards[step], dones, infos)
            ):
                return None
        return self._advance_past(rollout)

    def _advance_past(self, rollout: Rollout) -> Rollout:
        """Keep the observations and the hidden state at which the next rollout starts."""
        self.observations = rollout.last_observations
        self._state = rollout.last_state
        return rollout


def _is_deterministic(plans: list[Plan]) -> np.ndarray:
    return np.concatenate([~plan.noise.any(2) for plan in plans])
