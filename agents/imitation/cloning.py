"""Maximum likelihood by the agent's own natural steps, which stop once a held-out share gains no more."""

import copy
import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import Runs, actor_batch
from curvrl.agents.natural_step.fisher import linearise
from curvrl.agents.natural_step.objective import Measure, Objective
from curvrl.agents.natural_step.steps import LineSearch
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.trainer import Trainer
from curvrl.curvature.base import Tensors

_HELD_OUT, _RUN, _BATCH = 0.1, 32, 2048  # its share; the steps that stay together; and the most in one batch
_FIRST_KL = 0.3
_STEPS_BETWEEN_CHECKS = 8
_CUTS = 4
_MOST_CHECKS = 100
_GAIN, _LEAST_GAIN = 0.03, 1e-3  # that count: a teacher without noise can be fitted a little better for ever
_FIT_STD, _LEAST_STD = 0.25, 0.15  # in half ranges. Without some noise, nothing more could be learned.


def clone(trainer: Trainer, shown: ReplayBuffer, random: np.random.Generator) -> float:
    """Fit the actor to the store's steps, and give the held-out mean log-likelihood."""
    policy = trainer.policy
    schedule = dataclasses.replace(trainer.schedule(), ent_coef=0.0)
    length = min(2 * _RUN if policy.state_size else _RUN, max(shown.total // 20, 1))
    rows = np.minimum(np.arange(math.ceil(shown.total / length) * length), shown.total - 1).reshape(-1, length)
    rows = random.permutation(rows[Runs.of(shown, rows).is_step.any(1)]).T
    held, kept = np.split(rows, [max(round(_HELD_OUT * rows.shape[1]), 1)], 1)
    _set_noise(policy, _FIT_STD)
    natural_step = copy.deepcopy(trainer.natural_step)
    natural_step.reset()
    checked, actions = _batch(policy, shown, held)
    best = -math.inf
    weights = {}
    bound = _FIRST_KL
    for _ in range(_MOST_CHECKS):
        for _ in range(_STEPS_BETWEEN_CHECKS):
            inputs, taken = _batch(policy, shown, random.permutation(kept, axis=1)[:, : max(_BATCH // length, 1)])
            actor = linearise(policy, inputs)
            objective = Objective(policy, actor, actor.fisher_of(None), _likelihood(policy, taken), schedule)
            LineSearch(bound, schedule.recipe).take(natural_step.direction(objective), objective)
        with torch.no_grad():
            score = float(_likelihood(policy, actions)(policy.outputs(checked)).mean())
        has_gained = score > best + max(_GAIN * abs(score), _LEAST_GAIN)
        if score > best:
            best = score
            weights = copy.deepcopy(policy.network.state_dict())
        if not has_gained and (bound := bound / 4) < _FIRST_KL / 4**_CUTS:
            break
    policy.network.load_state_dict(weights)
    with torch.no_grad():
        errors = _errors(policy, policy.outputs(checked), actions)
    _set_noise(policy, max(float(errors.square().mean().sqrt()), _LEAST_STD) if errors.numel() else _LEAST_STD)
    return best


def _batch(policy: Policy, shown: ReplayBuffer, rows: np.ndarray) -> tuple:
    inputs, places = actor_batch(policy, shown, Runs.of(shown, rows))
    return inputs, torch.as_tensor(shown.read("actions", rows[places]), device=policy.network.device)


def _errors(policy: Policy, outputs: Tensors, actions: Tensor) -> Tensor:
    """Of the mean quantities, in half ranges. A mean beyond a bound is right where the demonstration is at it."""
    parts = policy.parts
    count = policy.parts.n_continuous
    means = outputs[0][:, :count]
    wanted = actions[:, :count]
    if policy.network.squash_output:
        return means.tanh() - wanted
    low = means.new_tensor(parts.low)
    high = means.new_tensor(parts.high)
    is_right = ((wanted >= high) & (means > high)) | ((wanted <= low) & (means < low))
    return (means - wanted) * ~is_right / (high / 2 - low / 2).clamp_min(1e-12)


def _likelihood(policy: Policy, actions: Tensor) -> Measure:
    """With the noise held still, which would otherwise shrink where the fit is easy and starve the rest."""
    count = policy.parts.n_continuous

    def measure(outputs: Tensors) -> Tensor:
        total = -(_errors(policy, outputs, actions) / _FIT_STD).square().sum(1) / 2 + 0 * outputs[-1].sum()
        if count == policy.parts.size:
            return total
        exact = torch.cat([actions[:, :count], outputs[0][:, count:]], 1)  # so that only the other parts count
        return total + policy.head.log_prob((exact, *(own.detach() for own in outputs[1:])), actions)

    return measure


@torch.no_grad()
def _set_noise(policy: Policy, std: float) -> None:
    network = policy.network
    parts = policy.parts
    if isinstance(network, QPolicy) and parts.n_continuous:
        network.set_noise(math.log(std))
    elif policy.mean_log_std() is not None:
        network.log_std.copy_(torch.as_tensor(std * np.maximum(parts.high / 2 - parts.low / 2, 1e-12)).log())
