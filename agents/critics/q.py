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

from curvrl.agents.critics.anchor import Anchor
from curvrl.agents.critics.base import Critic
from curvrl.agents.critics.climbing import Climb, softmax
from curvrl.agents.memory import samplers
from curvrl.agents.memory.goals import ACHIEVED, DESIRED, Judge, later_goals, unmet
from curvrl.agents.memory.samplers import Runs
from curvrl.agents.memory.store import Store
from curvrl.agents.policy.plain import Plain
from curvrl.agents.policy.policy import Inputs, Policy
from curvrl.agents.recipe.now import Now
from curvrl.agents.update.fisher import linearise
from curvrl.agents.update.objective import Likelihood, Linear, Measure, Objective, smaller_fisher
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

    def can_start(self, memory: Store) -> bool:
        """Before any reward Q is noise, which a natural step would follow as far as any signal."""
        return len(memory) >= min(_FIRST_ROWS, memory.size // 2) and bool(self.unit or self.judge)

    def observe(self, policy: Policy, memory: Store, goes_on: np.ndarray, now: Now) -> None:
        """Once most steps are paid, those from before any reward only contradict them."""
        super().observe(policy, memory, goes_on, now)
        paid, start = (memory.read("rewards", memory.recent[-1]) != 0).mean(), int(memory.recent[-1].min())
        if self._unpaid_rows > memory.total:  # they were of a replay that is gone
            self._unpaid_rows = 0
        if not (paid or self.judge) and self._unpaid_rows >= start:
            self._unpaid_rows = memory.total
        memory.outdated = min(self._unpaid_rows, start) if paid > 0.5 else 0

    def objective(self, policy: Policy, memory: Store, now: Now, random: np.random.Generator) -> Objective:
        rows = samplers.steps(memory, 2 * now.recipe.batch_size, random)
        held = self._anchor.rows(memory, now.recipe.batch_size, now, random)
        rows[(free := len(rows) - len(held)) :] = held
        raw, masks = memory.read("observations", rows), memory.read("masks", rows)
        if count := self._relabelled(free, now):
            real, achieved = raw[DESIRED][:count], raw[ACHIEVED][:count]
            real[:] = unmet(later_goals(memory, rows[:count], random), real, achieved)
        features, stack = policy.features(raw), _networks(policy).actor
        legal = None if masks is None else stack.tensor(masks).bool()
        actor = linearise(policy, Inputs(stack.tensor(policy.for_actor(features)), legal))
        outputs = actor.outputs[0].numpy(force=True)
        qs, unit = _working(policy, now).q, self.scale.size or 1
        if count := policy.parts.quantities:
            slopes = self._climb.slopes(qs, unit, outputs, features, now, random)
            std = float(np.exp(log_std_of(outputs[:, count:])).mean())
            self.stats |= {"train/entropy_weight": self._climb.entropy_weight, "train/std": std}
        else:
            slopes = self._climb.chances(qs, unit, features, masks, now) - softmax(outputs)
        if len(held):
            misses = _misses(policy, outputs[free:], memory.read("actions", held))
            own = slopes[:, : misses.shape[1]]
            own[free:] += self._anchor.pull(misses, own, memory, now)
        fisher = smaller_fisher(actor, len(rows), len(rows), now, random)
        # A step moves quantities by a fraction of their noise, so their slopes serve the line search too.
        measure: Measure = Linear(stack.tensor(slopes))
        if policy.parts.options:
            measure = Likelihood(stack.tensor(slopes + softmax(outputs)))
        objective, first = Objective(policy, actor, fisher, measure, now), stack.parameters[0]
        is_free = actor.layout.parameters[0] is first  # or else it is frozen
        if policy.parts.quantities and is_free and (now.can_fall or self.judge):
            # No step tells the weights of a rare or useless input to shrink, and their noise would trip a robot.
            objective.decay = torch.zeros_like(actor.params)
            objective.decay[: first.numel()] = -_INPUT_DECAY * math.sqrt(now.kl_bound) * first.detach().flatten()
        return objective

    @contextmanager
    def fitting(self, policy: Policy, memory: Store, now: Now, random: np.random.Generator) -> Iterator[None]:
        """The compiled loops run on a thread of their own, since the actor's step needs no more of Q."""
        if not now.critic_work:
            yield
            return
        networks, optimizer = _working(policy, now), policy.network.optimizer
        # The highest of noisy values is too high, and a long lag averages that noise out.
        lag = np.clip(memory.total / _ROWS_FOR_A_LAG * bool(policy.parts.options), *_LAGS)

        def regress() -> None:
            for q, target, order in zip(networks.q, networks.q_target, orders, strict=True):
                loss = q.regress(optimizer, inputs, targets, chosen, list(order.reshape(now.critic_work, -1)))
                target.follow(q, 1 - (1 - 1 / lag) ** now.critic_work)
            for own in (_networks(policy).q, _networks(policy).q_target):
                for idle in own[len(orders) :]:  # so that it can set in at any time
                    idle.follow(own[0], 1)
            self.stats["train/value_loss"] = unit**2 * loss
            policy.network.is_fitted.fill_(1)  # type: ignore[operator]

        with self.in_own_unit(policy) as unit, ThreadPoolExecutor(1) as beside:
            count = now.critic_work * now.recipe.batch_size
            inputs, targets, chosen = self._examples(policy, memory, count, unit, now, random)
            orders = [random.permutation(len(targets))[:count] for _ in networks.q]
            is_compiled = all(q.is_compiled_with(optimizer) for q in networks.q)
            finish = beside.submit(regress).result if is_compiled else regress
            yield
            finish()

    def review(self, policy: Policy, memory: Store, now: Now) -> None:
        """Q beside the returns that followed, for the newest steps that have had the time."""
        length, worlds = min(round(3 / max(1 - now.gamma, 1e-3)), _LONGEST_REVIEW), len(memory.latest)
        chain = [
            np.arange(max(memory.total - (length + 1) * worlds - _REVIEWED, memory.first), memory.total)[:_REVIEWED]
        ]
        for _ in range(length):
            chain.append(memory.after(chain[-1]))
        runs = Runs(np.array(chain[:-1]), np.array(chain[1:]))
        if (is_step := runs.is_step[0]).any():
            first, last = (
                policy.values(memory.read("observations", rows), memory.read("states", rows))
                for rows in (chain[0], chain[-1])
            )
            # Q stands in beyond a time limit, since to leave those steps out would keep mostly the ones before a fall.
            last *= now.gamma ** runs.is_step.sum(0) * ~(memory.read("terminated", runs.rows) & runs.is_step).any(0)
            real = now.gamma ** np.arange(length) @ (self.rewards(policy, memory, runs.rows, now) * runs.is_step) + last
            self.stats |= {"train/q": float(first[is_step].mean()), "train/q_real": float(real[is_step].mean())}

    def state_dict(self) -> dict[str, Any]:
        own = {"anchor": [self._anchor.start, self._anchor.end], "unpaid_rows": self._unpaid_rows}
        return super().state_dict() | asdict(self._climb) | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._climb = Climb(*(float(state[own.name]) for own in fields(Climb)))
        self._anchor, self._unpaid_rows = Anchor(*map(int, state["anchor"])), int(state["unpaid_rows"])

    def _examples(
        self, policy: Policy, memory: Store, count: int, unit: float, now: Now, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Q's inputs, their λ-returns, and the output that each is for."""
        runs, features, rewards, terminated = self._draw(policy, memory, count, now, random)
        outcomes = self._of_quantities if policy.parts.quantities else self._of_choices
        values, is_best, regrets = outcomes(policy, memory, runs, features, now, random)
        traces = now.gae_lambda * (is_best & runs.goes_on & ~terminated)
        own = rewards / unit - _REGRET_SHARE * regrets + (1 - traces) * now.gamma * values * ~terminated
        targets = samplers.traced(own, now.gamma * traces)[runs.is_step].astype(np.float32)
        inputs, actions = features[:-1][runs.is_step], memory.read("actions", runs.rows[runs.is_step])
        if policy.parts.quantities:
            return np.hstack([inputs, actions]), targets, np.zeros(len(inputs))
        return inputs, targets, actions[:, 0]

    def _draw(self, policy: Policy, memory: Store, count: int, now: Now, random: np.random.Generator) -> _Drawn:
        length = int(np.clip(2.4 / max(1 - now.gae_lambda, 1e-3), *_WINDOWS))
        runs = samplers.windows(memory, count, length, random)
        chain = np.vstack([runs.rows, runs.after[-1:]])
        raw = memory.read("observations", chain.ravel())
        rewards, terminated = memory.read("rewards", runs.rows), memory.read("terminated", runs.rows)
        if (relabelled := self._relabelled(chain.shape[1], now)) and self.judge:
            goals = raw[DESIRED].reshape(*chain.shape, *raw[DESIRED].shape[1:])
            goals[:, :relabelled] = later_goals(memory, chain[0, :relabelled], random)
            is_other = runs.is_step & (np.arange(chain.shape[1]) < relabelled)
            achieved, desired = (
                raw[key].reshape(*chain.shape, *raw[key].shape[1:])[1:][is_other] for key in (ACHIEVED, DESIRED)
            )
            infos = memory.read("infos", runs.rows[is_other])
            rewards[is_other], ends = self.judge(achieved, desired, np.array([info or {} for info in infos]))
            if ends is not None:
                terminated[is_other] = ends
        rewards = self.scale.clipped(self.priced(policy, rewards, memory.read("costs", runs.rows), now))
        return _Drawn(runs, policy.features(raw).reshape(*chain.shape, -1), rewards, terminated)

    def _relabelled(self, runs: int, now: Now) -> int:
        """How many of the runs get other goals. They are the first ones."""
        others = now.recipe.relabelled_goals if self.judge else 0
        return runs * others // (others + 1)

    def _of_quantities(
        self, policy: Policy, memory: Store, runs: Runs, features: np.ndarray, now: Now, random: np.random.Generator
    ) -> _Outcomes:
        networks, count = _working(policy, now), policy.parts.quantities
        rows = features[1:].reshape(runs.rows.size, -1)
        outputs = networks.actor(policy.for_actor(rows))
        means, stds = outputs[:, :count], np.exp(log_std_of(outputs[:, count:]))
        inputs = np.hstack([rows, np.tanh(means + stds * random.standard_normal(means.shape, np.float32))])
        return _Outcomes(np.min([q(inputs)[:, 0] for q in networks.q_target], 0).reshape(runs.rows.shape))

    def _of_choices(
        self, policy: Policy, memory: Store, runs: Runs, features: np.ndarray, now: Now, random: np.random.Generator
    ) -> _Outcomes:
        rows = np.vstack([runs.rows, runs.after[-1:]]).ravel()
        masks, taken = memory.read("masks", rows), memory.read("actions", rows)[:, 0].astype(int)
        table = np.min([q(features.reshape(len(rows), -1)) for q in _working(policy, now).q_target], 0)
        values = (table if masks is None else np.where(masks, table, -np.inf)).max(1).reshape(features.shape[:2])
        regrets = values - table[np.arange(len(rows)), taken].reshape(values.shape)
        return _Outcomes(values[1:], regrets[1:] == 0, regrets[:-1])


def _misses(policy: Policy, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """From the actor's means or chances to these actions."""
    if count := policy.parts.quantities:
        return actions - np.tanh(outputs[:, :count])
    return (np.arange(outputs.shape[1]) == actions) - softmax(outputs)


def _working(policy: Policy, now: Now) -> Plain:
    """Where nothing can be lost, a second network's doubt would only keep the actor from a rare reward."""
    networks, is_wary = _networks(policy), now.can_fall or now.recipe.n_critics
    return networks if is_wary else replace(networks, q=networks.q[:1], q_target=networks.q_target[:1])


def _networks(policy: Policy) -> Plain:
    if policy.plain is None:
        require(False, f'The pathwise gradient needs a plain policy, but {policy.why_not_plain}. Use gradient="score".')
    assert policy.plain is not None
    return policy.plain
