"""Behaviour cloning by maximum likelihood, with the agent's natural steps and early stopping on held-out data."""

import copy
import dataclasses
import math
import warnings

import numpy as np
import torch
from torch import Tensor

from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.buffers.samplers import RowSequences, actor_batch
from curvrl.agents.imitation.checks import is_legal
from curvrl.agents.natural_step.fisher import linearise
from curvrl.agents.natural_step.objective import Measure, Objective, smaller_fisher
from curvrl.agents.natural_step.steps import LineSearch
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.policy.structured import Product
from curvrl.agents.trainer import Trainer
from curvrl.curvature.base import Tensors

_HELD_OUT_SHARE = 0.1
_SEQUENCE_LENGTH = 32  # consecutive steps that stay together in the split and in batches
_MAX_BATCH_SIZE = 2048
_FISHER_SHARE = 0.25  # of a batch, whatever the agent's `fisher_share`: it halves the time, for about the same fit
_FIRST_KL = 0.3
_STEPS_BETWEEN_CHECKS = 8
_MAX_KL_CUTS = 4  # each check without a gain divides the KL bound by 4
_MOST_CHECKS = 100
# Smaller gains do not count, since the fit to a noise-free teacher can improve slightly for ever.
_MIN_RELATIVE_GAIN = 0.03
_MIN_ABSOLUTE_GAIN = 1e-3
# Standard deviations, in half action ranges: during the fit, and the least after it, so that the policy still explores.
_FIT_STD = 0.25
_MIN_STD = 0.15


def clone(trainer: Trainer, demonstrations: ReplayBuffer, rng: np.random.Generator) -> float:
    """Fit the actor to the demonstrations, and return the mean log-likelihood on the held-out steps."""
    policy = trainer.policy
    _unmask_illegal_actions(policy, demonstrations)
    recipe = trainer.recipe.model_copy(update={"fisher_share": _FISHER_SHARE})
    schedule = dataclasses.replace(trainer.schedule(), ent_coef=0.0, recipe=recipe)
    n_rows = len(demonstrations)
    length = min(2 * _SEQUENCE_LENGTH if policy.state_size else _SEQUENCE_LENGTH, max(n_rows // 20, 1))
    padded = np.minimum(np.arange(math.ceil(n_rows / length) * length), n_rows - 1)
    rows = demonstrations.first + padded.reshape(-1, length)
    rows = rng.permutation(rows[RowSequences.of(demonstrations, rows).is_transition.any(1)]).T
    held_out_rows, train_rows = np.split(rows, [max(round(_HELD_OUT_SHARE * rows.shape[1]), 1)], 1)
    _set_noise(policy, _FIT_STD)
    natural_step = copy.deepcopy(trainer.natural_step)
    natural_step.reset()
    held_out_inputs, held_out_actions = _batch(policy, demonstrations, held_out_rows)
    best_score = -math.inf
    best_weights = {}
    kl_bound = _FIRST_KL
    for _ in range(_MOST_CHECKS):
        for _ in range(_STEPS_BETWEEN_CHECKS):
            sequences = rng.permutation(train_rows.shape[1])[: max(_MAX_BATCH_SIZE // length, 1)]
            inputs, actions = _batch(policy, demonstrations, train_rows[:, sequences])
            actor = linearise(policy, inputs)
            fisher = smaller_fisher(actor, inputs.size, inputs.size, schedule, rng)
            objective = Objective(policy, actor, fisher, _log_likelihood(policy, actions), schedule)
            LineSearch(kl_bound, schedule.recipe).take(natural_step.direction(objective), objective)
        with torch.no_grad():
            score = float(_log_likelihood(policy, held_out_actions)(policy.outputs(held_out_inputs)).mean())
        has_gained = score > best_score + max(_MIN_RELATIVE_GAIN * abs(score), _MIN_ABSOLUTE_GAIN)
        if score > best_score:
            best_score = score
            best_weights = copy.deepcopy(policy.network.state_dict())
        if not has_gained and (kl_bound := kl_bound / 4) < _FIRST_KL / 4**_MAX_KL_CUTS:
            break
    policy.network.load_state_dict(best_weights)
    with torch.no_grad():
        errors = _action_errors(policy, policy.outputs(held_out_inputs), held_out_actions)
    _set_noise(policy, max(float(errors.square().mean().sqrt()), _MIN_STD) if errors.numel() else _MIN_STD)
    return best_score


def _unmask_illegal_actions(policy: Policy, demonstrations: ReplayBuffer) -> None:
    """Drop the masks that forbid their step's action, whose log-likelihood would drown out all the others."""
    if "masks" not in demonstrations.columns:
        return
    rows = np.arange(demonstrations.first, demonstrations.total)
    rows = rows[demonstrations.after(rows) > rows]
    masks = demonstrations.read("masks", rows)[:, policy.parts.mask_columns]
    illegal_rows = rows[~is_legal(policy.parts, masks, demonstrations.read("actions", rows))]
    if len(illegal_rows):
        warnings.warn(
            "The teacher chose actions that the environment's masks forbid, which say nothing about the best legal "
            "one. Let its predict take action_masks.",
            stacklevel=2,
        )
        demonstrations.write(illegal_rows, masks=True)


def _batch(policy: Policy, demonstrations: ReplayBuffer, rows: np.ndarray) -> tuple:
    """Return the actor's inputs and the demonstrated actions for `rows`, of shape (time, sequences)."""
    inputs, places = actor_batch(policy, demonstrations, RowSequences.of(demonstrations, rows))
    return inputs, torch.as_tensor(demonstrations.read("actions", rows[places]), device=policy.network.device)


def _action_errors(policy: Policy, outputs: Tensors, actions: Tensor) -> Tensor:
    """Return the errors of the mean continuous actions, in half action ranges, of shape (batch, n_continuous).

    A mean beyond a bound has no error where the demonstrated action is at that bound.
    """
    parts = policy.parts
    n_continuous = policy.parts.n_continuous
    means = outputs[0][:, :n_continuous]
    targets = actions[:, :n_continuous]
    if policy.network.squash_output:
        return means.tanh() - targets
    low = means.new_tensor(parts.low)
    high = means.new_tensor(parts.high)
    is_saturated = ((targets >= high) & (means > high)) | ((targets <= low) & (means < low))
    return (means - targets) * ~is_saturated / (high / 2 - low / 2).clamp_min(1e-12)


def _log_likelihood(policy: Policy, actions: Tensor) -> Measure:
    """Return a function from the actor's outputs to the log-likelihood of each of `actions`.

    The standard deviation is fixed. A learned one would shrink where the fit is easy, at the expense of the rest.
    """
    n_continuous = policy.parts.n_continuous

    def measure(outputs: Tensors) -> Tensor:
        total = -(_action_errors(policy, outputs, actions) / _FIT_STD).square().sum(1) / 2 + 0 * outputs[-1].sum()
        if n_continuous == policy.parts.size:
            return total
        if isinstance(policy.head, Product):
            return total + policy.head.discrete_log_prob(outputs, actions)
        return total + policy.head.log_prob(outputs, actions)

    return measure


@torch.no_grad()
def _set_noise(policy: Policy, std: float) -> None:
    """Set the standard deviation of the continuous actions, in half action ranges."""
    network = policy.network
    parts = policy.parts
    if isinstance(network, QPolicy) and parts.n_continuous:
        network.set_noise(math.log(std))
    elif policy.mean_log_std() is not None:
        network.log_std.copy_(torch.as_tensor(std * np.maximum(parts.high / 2 - parts.low / 2, 1e-12)).log())
