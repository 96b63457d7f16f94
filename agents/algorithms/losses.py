"""The critics' targets and losses."""

import torch
from torch import Tensor
from torch.nn import functional


def lambda_returns(rewards: Tensor, discounts: Tensor, next_values: Tensor, lambdas: Tensor) -> Tensor:
    """`Gₜ = rₜ + γₜ((1 - λₜ)Vₜ₊₁ + λₜGₜ₊₁)` for tensors of shape `(time, batch)`.

    A discount is 0 at a termination, and a lambda is 0 wherever a sequence does not go on.
    """
    traces = discounts * lambdas
    returns = torch.addcmul(rewards, discounts - traces, next_values)
    steps = returns.unbind()
    for time in reversed(range(len(steps) - 1)):
        steps[time].addcmul_(traces[time], steps[time + 1])
    return returns


def value_loss(q: Tensor, td_target: Tensor) -> Tensor:
    """Squared, so that Q learns the mean: a robust loss would undervalue a rare, large reward.

    Both arguments are normalised, so that returns have a spread of about 1.
    """
    return functional.mse_loss(q, td_target)


def dynamics_loss(prediction: Tensor, dynamics_target: Tensor) -> Tensor:
    """Huber's, since a contact makes rare, large changes that cannot be predicted."""
    return functional.smooth_l1_loss(prediction, dynamics_target)


def novelty_loss(prediction: Tensor, random_features: Tensor) -> Tensor:
    return functional.mse_loss(prediction, random_features)


def weighted_sum(losses: dict[str, Tensor], weights: dict[str, float]) -> Tensor:
    """A loss that has no weight counts once."""
    first, *others = (loss if weights.get(name, 1) == 1 else weights[name] * loss for name, loss in losses.items())
    return sum(others, first)
