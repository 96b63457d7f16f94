"""Rollouts and their recording, which is the same whether a worker or the main process steps the environments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curvrl.envs.worlds.base import Info
from curvrl.envs.worlds.batches import join, map_arrays

#: Info key that marks an episode that was cut short to stagger the environments. Such episodes are not logged.
STAGGERED = "curvrl.staggered"


class Plan(NamedTuple):
    """A request for steps: the actor, and its sampling noise of shape (steps, envs, outputs).

    `info_keys` names the keys to keep from every step's infos. None keeps them all.
    """

    actor: Any
    noise: np.ndarray
    info_keys: tuple[str, ...] | None = ()

    def of(self, envs: slice) -> "Plan":
        """The plan for a slice of the environments."""
        return self._replace(noise=self.noise[:, envs])


class Rollout(NamedTuple):
    """Raw transitions. Arrays have the shape (steps, envs, ...)."""

    observations: Any  # steps + 1 of them: the last is where the next rollout starts
    states: np.ndarray  # steps + 1: the hidden state before each observation, not yet zeroed at episode starts
    actions: np.ndarray  # rows, as the actor sampled them
    log_probs: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    idle: np.ndarray  # the steps that are no transitions, such as one that an environment spent on its reset
    masks: np.ndarray | None
    infos: np.ndarray | None
    endings: list[tuple[int, int, Info]]  # (step, env, info) for each done

    @property
    def last_observations(self) -> Any:
        return map_arrays(lambda part: part[-1], self.observations)

    @property
    def last_state(self) -> np.ndarray:
        """The hidden state that the next rollout starts from: zero where an episode has just ended."""
        return self.states[-1] * ~(self.dones | self.idle)[-1, :, None]

    def followed_by(self, later: "Rollout") -> "Rollout":
        """Concatenate in time. `later` starts at this rollout's last observation."""
        observations_and_states = map_arrays(lambda old, new: np.concatenate([old, new[1:]]), self[:2], later[:2])
        pairs = zip(self[2:-1], later[2:-1], strict=True)
        columns = (None if old is None or new is None else join([old, new]) for old, new in pairs)
        endings = self.endings + [(len(self.rewards) + step, env, info) for step, env, info in later.endings]
        return Rollout._make([*observations_and_states, *columns, endings])

    @staticmethod
    def side_by_side(parts: list["Rollout"]) -> "Rollout":
        """Concatenate the shards' rollouts along the environment axis."""
        starts = np.cumsum([0, *(part.rewards.shape[1] for part in parts)]).tolist()
        endings = [
            (step, start + env, info)
            for start, part in zip(starts, parts, strict=False)
            for step, env, info in part.endings
        ]
        fields = zip(*(part[:-1] for part in parts), strict=True)
        columns = (None if field[0] is None else join(field, 1) for field in fields)
        return Rollout._make([*columns, sorted(endings, key=lambda ending: ending[:2])])


class Recording:
    """Builds a `Rollout` step by step. Call `act` and `add` in turn, once for each step of the plan."""

    def __init__(self, plan: Plan, observations: Any, state: np.ndarray) -> None:
        self._plan = plan
        self.state = state
        self._states = [state]
        self.observations = [observations]
        self._outputs: list[np.ndarray] = []
        self.sampled: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []
        self._endings: list[tuple[int, int, Info]] = []
        shape = plan.noise.shape[:2]
        self._rewards = np.empty(shape, np.float32)
        self._dones = np.empty(shape, bool)
        self._idle = np.zeros(shape, bool)
        self._infos = None if plan.info_keys == () else np.empty(shape, object)

    def act(self, legal: Any) -> Any:
        """Sample the next actions, in the environment's format. `legal` is its action masks, or None."""
        actor = self._plan.actor
        noise = self._plan.noise
        masks = None if legal is None else actor.parts.masks(legal, len(self.state))
        outputs, sampled, taken, self.state = actor.act(
            self.observations[-1], self.state, noise[len(self.sampled)], masks
        )
        self._outputs.append(outputs)
        self.sampled.append(sampled)
        self._states.append(self.state)
        if masks is not None:
            self._masks.append(masks)
        return taken

    def last_log_probs(self) -> np.ndarray:
        return self._plan.actor.log_probs(self._outputs[-1], self.sampled[-1], self._plan.noise[len(self.sampled) - 1])

    def add(self, observations: Any, rewards: Any, dones: np.ndarray, infos: Mapping[int, Info], idle: Any) -> None:
        """Record a step's results. `observations` is not copied. `idle` is None if no environment can idle."""
        step = len(self.sampled) - 1
        info_keys = self._plan.info_keys
        self.observations.append(observations)
        self._rewards[step] = rewards
        self._dones[step] = dones
        if idle is not None:
            self._idle[step] = idle
        self._endings += [(step, env, infos[env]) for env in dones.nonzero()[0].tolist()]
        if self.state.size:
            self.state = self.state * ~(dones | self._idle[step])[:, None]
        if self._infos is None:
            return
        for env in range(len(dones)):
            info = infos.get(env, {})
            self._infos[step, env] = (
                dict(info) if info_keys is None else {key: info[key] for key in info_keys if key in info}
            )

    def rollout(self) -> Rollout:
        observations = map_arrays(lambda *steps: np.array(steps), *self.observations)
        sampled = np.array(self.sampled)
        steps = len(sampled)  # fewer than planned if the rollout ends with an episode
        noise = self._plan.noise[:steps]
        log_probs = self._plan.actor.log_probs(np.array(self._outputs), sampled, noise).astype(np.float32)
        return Rollout(
            observations=observations,
            states=np.array(self._states),
            actions=sampled,
            log_probs=log_probs,
            rewards=self._rewards[:steps],
            dones=self._dones[:steps],
            idle=self._idle[:steps],
            masks=np.array(self._masks) if self._masks else None,
            infos=None if self._infos is None else self._infos[:steps],
            endings=self._endings,
        )


def is_truncated(info: Info) -> bool:
    """Whether the episode was truncated and its last observation is known, so that its value can be bootstrapped."""
    return bool(info.get("TimeLimit.truncated")) and info.get("terminal_observation") is not None
