"""Steps that an actor plays, recorded in one way whoever steps the worlds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curvrl.envs.worlds.base import Info
from curvrl.envs.worlds.batches import each, join

#: In the info of an episode that was given up, and so counts in no log.
STAGGERED = "curvrl.staggered"


class Plan(NamedTuple):
    """A step for each row of `noise`. Of every step's infos, the keys in `noted` are kept, or all with None."""

    actor: Any
    noise: np.ndarray
    noted: tuple[str, ...] | None = ()

    def of(self, worlds: slice) -> "Plan":
        return self._replace(noise=self.noise[:, worlds])


class Rollout(NamedTuple):
    """Raw samples with time along the first axis and worlds along the second."""

    observations: Any  # one more than the actions: the last is where the next rollout starts
    states: np.ndarray  # as many: the actor's memory as it meets each observation, unless that starts an episode
    actions: np.ndarray  # rows, as the actor sampled them
    log_probs: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    idle: np.ndarray  # the steps that a world spent on its reset, which are no samples
    masks: np.ndarray | None
    infos: np.ndarray | None
    endings: list[tuple[int, int, Info]]  # the step, world and info of each done

    @property
    def last_observations(self) -> Any:
        return each(lambda part: part[-1], self.observations)

    @property
    def last_state(self) -> np.ndarray:
        return self.states[-1] * ~(self.dones | self.idle)[-1, :, None]

    def followed_by(self, later: "Rollout") -> "Rollout":
        longer = each(lambda old, new: np.concatenate([old, new[1:]]), self[:2], later[:2])
        columns = (None if own is None else join([own, new]) for own, new in zip(self[2:-1], later[2:-1], strict=True))
        endings = self.endings + [(len(self.rewards) + step, world, info) for step, world, info in later.endings]
        return Rollout._make([*longer, *columns, endings])

    @staticmethod
    def side_by_side(parts: list["Rollout"]) -> "Rollout":
        starts = np.cumsum([0, *(part.rewards.shape[1] for part in parts)]).tolist()
        endings = [
            (step, at + own, info) for at, part in zip(starts, parts, strict=False) for step, own, info in part.endings
        ]
        columns = (None if own[0] is None else join(own, 1) for own in zip(*(part[:-1] for part in parts), strict=True))
        return Rollout._make([*columns, sorted(endings, key=lambda ending: ending[:2])])


class Recording:
    """Call `act` and `add` in turn, once for each step of the plan."""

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
        self._infos = None if plan.noted == () else np.empty(shape, object)

    def act(self, legal: Any) -> Any:
        """The actions, as a batch of the environment's. `legal` is its masks, or None."""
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
        """`observations` must be a new batch. `idle` is None where no world can be."""
        step = len(self.sampled) - 1
        noted = self._plan.noted
        self.observations.append(observations)
        self._rewards[step], self._dones[step] = rewards, dones
        if idle is not None:
            self._idle[step] = idle
        self._endings += [(step, world, infos[world]) for world in dones.nonzero()[0].tolist()]
        if self.state.size:
            self.state = self.state * ~(dones | self._idle[step])[:, None]
        for world in range(len(dones)) if self._infos is not None else ():
            info = infos.get(world, {})
            self._infos[step, world] = dict(info) if noted is None else {key: info[key] for key in noted if key in info}  # type: ignore[index]

    def rollout(self) -> Rollout:
        observations = each(lambda *steps: np.array(steps), *self.observations)
        sampled = np.array(self.sampled)
        log_probs = self._plan.actor.log_probs(np.array(self._outputs), sampled, self._plan.noise).astype(np.float32)
        told = self._rewards, self._dones, self._idle, np.array(self._masks) if self._masks else None, self._infos
        return Rollout(observations, np.array(self._states), sampled, log_probs, *told, self._endings)


def is_cut(info: Info) -> bool:
    """Whether the episode that ended with this info would have gone on, from an observation that is known."""
    return bool(info.get("TimeLimit.truncated")) and info.get("terminal_observation") is not None
