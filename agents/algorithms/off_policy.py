"""A Q function fitted from replay. The gradient reaches quantities through it, and choices move toward its best."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from curvrl.agents.algorithms.anchor import Anchor
from curvrl.agents.algorithms.base import Critic
from curvrl.agents.algorithms.climbing import Climb, softmax
from curvrl.agents.buffers import samplers
from curvrl.agents.buffers.hindsight import ACHIEVED, DESIRED, Judge, later_goals, unmet
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import Runs
from curvrl.agents.natural_step.fisher import linearise
from curvrl.agents.natural_step.objective import Likelihood, Linear, Measure, Objective, smaller_fisher
from curvrl.agents.policy.plain import Plain
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.agents.recipe.schedule import Schedule
from curvrl.envs.pool.actor import log_std_of
from curvrl.errors import require

_FIRST_ROWS = 1000  # only fill the replay
_WINDOWS = 4, 32  # the shortest and the longest. In between, they end where a trace has faded to a tenth
_REGRET_SHARE = 0.5  # is taken off again, so that noise seldom swaps options (Bellemare et al., on the action gap)
_INPUT_DECAY = 0.016  # of the actor's first weights, in a step whose KL is 1
_REVIEWED, _LONGEST_REVIEW = 256, 300
_LAGS, _ROWS_FOR_A_LAG = (10, 50), 1000  # in the critic's steps


class _Drawn(NamedTuple):
    """Runs of steps, with the features of each and then of the last outcomes."""

    runs: Runs
    features: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray


class _Outcomes(NamedTuple):
    """The lagging value of each step's outcome, whether the best option was taken there, and what its own has lost."""

    values: np.ndarray
    is_best: Any = True
    regrets: Any = 0


class QCritic(Critic):
    """
    Attributes:
        judge: the rewards of other goals, where the environment has goals.
    """

    judge: Judge | None = None
    reward_clip = 3.0  # a wild reward stays in the replay, and a real prize counts in full once it has recurred

    def __init__(self) -> None:
        super().__init__()
        self._climb, self._anchor, self._unpaid_rows = Climb(), Anchor(), 0

    def last_layers(self, policy: Policy) -> Sequence[nn.Linear]:
        return [own.modules[-1] for own in (*_networks(policy).q, *_networks(policy).q_target)]  # type: ignore[misc]

    def can_start(self, buffer: ReplayBuffer) -> bool:
        """Before any reward Q is noise, which a natural step would follow as far as any signal."""
        return len(buffer) >= min(_FIRST_ROWS, buffer.size // 2) and bool(self.unit or self.judge)

    def observe(self, policy: Policy, buffer: ReplayBuffer, goes_on: np.ndarray, schedule: Schedule) -> None:
        """Once most steps are paid, those from before any reward only contradict them."""
        super().observe(policy, buffer, goes_on, schedule)
        paid, start = (buffer.read("rewards", buffer.recent[-1]) != 0).mean(), int(buffer.recent[-1].min())
        if self._unpaid_rows > buffer.total:  # they were of a replay that is gone
            self._unpaid_rows = 0
        if not (paid or self.judge) and self._unpaid_rows >= start:
            self._unpaid_rows = buffer.total
        buffer.outdated = min(self._unpaid_rows, start) if paid > 0.5 else 0

    def objective(
        self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule, random: np.random.Generator
    ) -> Objective:
        rows = samplers.steps(buffer, 2 * schedule.recipe.batch_size, random)
        held = self._anchor.rows(buffer, schedule.recipe.batch_size, schedule, random)
        rows[(free := len(rows) - len(held)) :] = held
        raw, masks = buffer.read("observations", rows), buffer.read("masks", rows)
        if count := self._relabelled(free, schedule):
            real, achieved = raw[DESIRED][:count], raw[ACHIEVED][:count]
            real[:] = unmet(later_goals(buffer, rows[:count], random), real, achieved)
        features, stack = policy.features(raw), _networks(policy).actor
        legal = None if masks is None else stack.tensor(masks).bool()
        actor = linearise(policy, Inputs(stack.tensor(policy.for_actor(features)), legal))
        outputs = actor.outputs[0].numpy(force=True)
        qs, unit = _working(policy, schedule).q, self.scale.size or 1
        if count := policy.parts.quantities:
            slopes = self._climb.slopes(qs, unit, outputs, features, schedule, random)
            std = float(np.exp(log_std_of(outputs[:, count:])).mean())
            self.stats |= {"train/entropy_weight": self._climb.entropy_weight, "train/std": std}
        else:
            slopes = self._climb.chances(qs, unit, features, masks, schedule) - softmax(outputs)
        if len(held):
            misses = _misses(policy, outputs[free:], buffer.read("actions", held))
            own = slopes[:, : misses.shape[1]]
            own[free:] += self._anchor.pull(misses, own, buffer, schedule)
        fisher = smaller_fisher(actor, len(rows), len(rows), schedule, random)
        # A step moves quantities by a fraction of their noise, so their slopes serve the line search too.
        measure: Measure = Linear(stack.tensor(slopes))
        if policy.parts.options:
            measure = Likelihood(stack.tensor(slopes + softmax(outputs)))
        objective, first = Objective(policy, actor, fisher, measure, schedule), stack.parameters[0]
        is_free = actor.layout.parameters[0] is first  # or else it is frozen
        if policy.parts.quantities and is_free and (schedule.can_fall or self.judge):
            # No step tells the weights of a rare or useless input to shrink, and their noise would trip a robot.
            objective.decay = torch.zeros_like(actor.params)
            objective.decay[: first.numel()] = -_INPUT_DECAY * math.sqrt(schedule.kl_bound) * first.detach().flatten()
        return objective

    @contextmanager
    def fitting(
        self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule, random: np.random.Generator
    ) -> Iterator[None]:
        """The compiled loops run on a thread of their own, since the actor's step needs no more of Q."""
        if not schedule.critic_work:
            yield
            return
        networks, optimizer = _working(policy, schedule), policy.network.optimizer
        # The highest of noisy values is too high, and a long lag averages that noise out.
        lag = np.clip(buffer.total / _ROWS_FOR_A_LAG * bool(policy.parts.options), *_LAGS)

        def regress() -> None:
            for q, target, order in zip(networks.q, networks.q_target, orders, strict=True):
                loss = q.regress(optimizer, inputs, targets, chosen, list(order.reshape(schedule.critic_work, -1)))
                target.follow(q, 1 - (1 - 1 / lag) ** schedule.critic_work)
            for own in (_networks(policy).q, _networks(policy).q_target):
                for idle in own[len(orders) :]:  # so that it can set in at any time
                    idle.follow(own[0], 1)
            self.stats["train/value_loss"] = unit**2 * loss
            policy.network.is_fitted.fill_(1)  # type: ignore[operator]

        with self.in_own_unit(policy) as unit, ThreadPoolExecutor(1) as beside:
            count = schedule.critic_work * schedule.recipe.batch_size
            inputs, targets, chosen = self._examples(policy, buffer, count, unit, schedule, random)
            orders = [random.permutation(len(targets))[:count] for _ in networks.q]
            is_compiled = all(q.is_compiled_with(optimizer) for q in networks.q)
            finish = beside.submit(regress).result if is_compiled else regress
            yield
            finish()

    def review(self, policy: Policy, buffer: ReplayBuffer, schedule: Schedule) -> None:
        """Q beside the returns that followed, for the newest steps that have had the time."""
        length, worlds = min(round(3 / max(1 - schedule.gamma, 1e-3)), _LONGEST_REVIEW), len(buffer.latest)
        chain = [
            np.arange(max(buffer.total - (length + 1) * worlds - _REVIEWED, buffer.first), buffer.total)[:_REVIEWED]
        ]
        for _ in range(length):
            chain.append(buffer.after(chain[-1]))
        runs = Runs(np.array(chain[:-1]), np.array(chain[1:]))
        if (is_step := runs.is_step[0]).any():
            first, last = (
                policy.values(buffer.read("observations", rows), buffer.read("states", rows))
                for rows in (chain[0], chain[-1])
            )
            # Q stands in beyond a time limit, since to leave those steps out would keep mostly the ones before a fall.
            last *= schedule.gamma ** runs.is_step.sum(0) * ~(buffer.read("terminated", runs.rows) & runs.is_step).any(
                0
            )
            real = (
                schedule.gamma ** np.arange(length) @ (self.rewards(policy, buffer, runs.rows, schedule) * runs.is_step)
                + last
            )
            self.stats |= {"train/q": float(first[is_step].mean()), "train/q_real": float(real[is_step].mean())}

    def state_dict(self) -> dict[str, Any]:
        own = {"anchor": [self._anchor.start, self._anchor.end], "unpaid_rows": self._unpaid_rows}
        return super().state_dict() | asdict(self._climb) | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._climb = Climb(*(float(state[own.name]) for own in fields(Climb)))
        self._anchor, self._unpaid_rows = Anchor(*map(int, state["anchor"])), int(state["unpaid_rows"])

    def _examples(
        self,
        policy: Policy,
        buffer: ReplayBuffer,
        count: int,
        unit: float,
        schedule: Schedule,
        random: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Q's inputs, their λ-returns, and the output that each is for."""
        runs, features, rewards, terminated = self._draw(policy, buffer, count, schedule, random)
        outcomes = self._of_quantities if policy.parts.quantities else self._of_choices
        values, is_best, regrets = outcomes(policy, buffer, runs, features, schedule, random)
        traces = schedule.gae_lambda * (is_best & runs.goes_on & ~terminated)
        own = rewards / unit - _REGRET_SHARE * regrets + (1 - traces) * schedule.gamma * values * ~terminated
        targets = samplers.traced(own, schedule.gamma * traces)[runs.is_step].astype(np.float32)
        inputs, actions = features[:-1][runs.is_step], buffer.read("actions", runs.rows[runs.is_step])
        if policy.parts.quantities:
            return np.hstack([inputs, actions]), targets, np.zeros(len(inputs))
        return inputs, targets, actions[:, 0]

    def _draw(
        self, policy: Policy, buffer: ReplayBuffer, count: int, schedule: Schedule, random: np.random.Generator
    ) -> _Drawn:
        length = int(np.clip(2.4 / max(1 - schedule.gae_lambda, 1e-3), *_WINDOWS))
        runs = samplers.windows(buffer, count, length, random)
        chain = np.vstack([runs.rows, runs.after[-1:]])
        raw = buffer.read("observations", chain.ravel())
        rewards, terminated = buffer.read("rewards", runs.rows), buffer.read("terminated", runs.rows)
        if (relabelled := self._relabelled(chain.shape[1], schedule)) and self.judge:
            goals = raw[DESIRED].reshape(*chain.shape, *raw[DESIRED].shape[1:])
            goals[:, :relabelled] = later_goals(buffer, chain[0, :relabelled], random)
            is_other = runs.is_step & (np.arange(chain.shape[1]) < relabelled)
            achieved, desired = (
                raw[key].reshape(*chain.shape, *raw[key].shape[1:])[1:][is_other] for key in (ACHIEVED, DESIRED)
            )
            infos = buffer.read("infos", runs.rows[is_other])
            rewards[is_other], ends = self.judge(achieved, desired, np.array([info or {} for info in infos]))
            if ends is not None:
                terminated[is_other] = ends
        rewards = self.scale.clipped(self.priced(policy, rewards, buffer.read("costs", runs.rows), schedule))
        return _Drawn(runs, policy.features(raw).reshape(*chain.shape, -1), rewards, terminated)

    def _relabelled(self, runs: int, schedule: Schedule) -> int:
        """How many of the runs get other goals. They are the first ones."""
        others = schedule.recipe.relabelled_goals if self.judge else 0
        return runs * others // (others + 1)

    def _of_quantities(
        self,
        policy: Policy,
        buffer: ReplayBuffer,
        runs: Runs,
        features: np.ndarray,
        schedule: Schedule,
        random: np.random.Generator,
    ) -> _Outcomes:
        networks, count = _working(policy, schedule), policy.parts.quantities
        rows = features[1:].reshape(runs.rows.size, -1)
        outputs = networks.actor(policy.for_actor(rows))
        means, stds = outputs[:, :count], np.exp(log_std_of(outputs[:, count:]))
        inputs = np.hstack([rows, np.tanh(means + stds * random.standard_normal(means.shape, np.float32))])
        return _Outcomes(np.min([q(inputs)[:, 0] for q in networks.q_target], 0).reshape(runs.rows.shape))

    def _of_choices(
        self,
        policy: Policy,
        buffer: ReplayBuffer,
        runs: Runs,
        features: np.ndarray,
        schedule: Schedule,
        random: np.random.Generator,
    ) -> _Outcomes:
        rows = np.vstack([runs.rows, runs.after[-1:]]).ravel()
        masks, taken = buffer.read("masks", rows), buffer.read("actions", rows)[:, 0].astype(int)
        table = np.min([q(features.reshape(len(rows), -1)) for q in _working(policy, schedule).q_target], 0)
        values = (table if masks is None else np.where(masks, table, -np.inf)).max(1).reshape(features.shape[:2])
        regrets = values - table[np.arange(len(rows)), taken].reshape(values.shape)
        return _Outcomes(values[1:], regrets[1:] == 0, regrets[:-1])


def _misses(policy: Policy, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """From the actor's means or chances to these actions."""
    if count := policy.parts.quantities:
        return actions - np.tanh(outputs[:, :count])
    return (np.arange(outputs.shape[1]) == actions) - softmax(outputs)


def _working(policy: Policy, schedule: Schedule) -> Plain:
    """Where nothing can be lost, a second network's doubt would only keep the actor from a rare reward."""
    networks, is_wary = _networks(policy), schedule.can_fall or schedule.recipe.n_critics
    return networks if is_wary else replace(networks, q=networks.q[:1], q_target=networks.q_target[:1])


def _networks(policy: Policy) -> Plain:
    if policy.plain is None:
        require(False, f'The pathwise gradient needs a plain policy, but {policy.why_not_plain}. Use gradient="score".')
    assert policy.plain is not None
    return policy.plain
