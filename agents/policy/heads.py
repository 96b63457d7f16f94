"""Each action distribution's log-probability, joint KL and Fisher matrix, in terms of the network's outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from stable_baselines3.common import distributions as sb3
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from curvrl.curvature.base import OutputHessian, Tensors
from curvrl.envs.pool.actor import LOG_STD_HALF_RANGE, LOG_STD_MIDDLE
from curvrl.errors import UserError

_MASKED_LOGIT = -1e8  # a masked logit, whose probability is 0. With -inf, 0 times its log would be NaN.
_UNIT_ENTROPY = math.log(2 * math.pi * math.e) / 2  # of a standard normal


class Head(ABC):
    """The mathematics of one kind of action distribution, as functions of the tensors that define it."""

    @abstractmethod
    def outputs(self, distribution: sb3.Distribution) -> Tensors:
        """The tensors that define `distribution`. They stay valid when SB3 reuses that object."""

    @abstractmethod
    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        """The `(batch,)` log-probabilities, without the Jacobian term of any squashing."""

    @abstractmethod
    def entropy(self, outputs: Tensors) -> Tensor:
        """The entropy before any squashing, summed over the action's dimensions."""

    @abstractmethod
    def kl(self, old: Tensors, new: Tensors) -> Tensor:
        """KL(old, new) for each sample, summed over the action's dimensions."""

    @abstractmethod
    def fisher(self, outputs: Tensors) -> OutputHessian:
        """The Hessian of the mean KL with respect to the new outputs, where they equal the old."""

    def choose(self, outputs: Tensors, deterministic: bool) -> Tensor:
        """Sample a row of actions for each observation, or take the mode if `deterministic`.

        Only heads that SB3 cannot sample from, or not under masks, need this.
        """
        raise NotImplementedError

    def masked(self, outputs: Tensors, masks: Tensor | None) -> Tensors:
        """The outputs of the distribution that is restricted to what `masks`, from `ActionParts.masks`, allow."""
        if masks is None:
            return outputs
        n_outputs = outputs[0].shape[-1]
        logits = outputs[0].masked_fill(~masks[..., :n_outputs], 2 * _MASKED_LOGIT)
        if n_binary := masks.shape[-1] - n_outputs:
            must_be_one = pad(~masks[..., n_outputs:], (n_outputs - n_binary, 0))
            logits = logits.masked_fill(must_be_one, -2 * _MASKED_LOGIT)
        return logits, *outputs[1:]


class Gaussian(Head):
    """A diagonal Gaussian. The outputs are the mean and the log std, which is shared or has a row per sample."""

    def __init__(self, squashed: bool) -> None:
        self._squashed = squashed

    def outputs(self, distribution: sb3.Distribution) -> Tensors:
        normal = distribution.distribution
        assert isinstance(normal, torch.distributions.Normal)
        return normal.loc, normal.scale.log()

    def choose(self, outputs: Tensors, deterministic: bool) -> Tensor:
        return outputs[0] if deterministic else outputs[0] + outputs[1].exp() * torch.randn_like(outputs[0])

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        mean, log_std = outputs
        if self._squashed:
            actions = sb3.TanhBijector.inverse(actions)
        return (0.5 - _UNIT_ENTROPY - 0.5 * ((actions - mean) * (-log_std).exp()).square() - log_std).sum(-1)

    def entropy(self, outputs: Tensors) -> Tensor:
        return (outputs[1] + _UNIT_ENTROPY).sum(-1)

    def kl(self, old: Tensors, new: Tensors) -> Tensor:
        shift = (old[0] - new[0]) * (-new[1]).exp()
        log_std_ratio = old[1] - new[1]
        return (0.5 * (shift.square() + (2 * log_std_ratio).expm1()) - log_std_ratio).sum(-1)

    def fisher(self, outputs: Tensors) -> OutputHessian:
        mean, log_std = (output.detach() for output in outputs)
        precision = (-2 * log_std).exp() / len(mean)
        log_std_fisher = 2 / math.prod(log_std.shape[:-1])
        return lambda changes: (changes[0] * precision, changes[1] * log_std_fisher)


class StateNoise(sb3.SquashedDiagGaussianDistribution):
    """A squashed Gaussian whose network gives the log std too, after the mean."""

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> "StateNoise":
        self.network_output = mean_actions
        return super().proba_distribution(*SquashedGaussian.parts((mean_actions,)))


class SquashedGaussian(Head):
    """A tanh-squashed Gaussian, whose one output holds the mean and then an unbounded log std.

    Squashing does not change the KL.
    """

    _gaussian = Gaussian(squashed=True)

    @staticmethod
    def parts(outputs: Tensors) -> Tensors:
        """The mean, and the log std after its soft bound."""
        mean, unbounded = outputs[0].chunk(2, -1)
        return mean, LOG_STD_MIDDLE + LOG_STD_HALF_RANGE * (unbounded / LOG_STD_HALF_RANGE).tanh()

    def outputs(self, distribution: sb3.Distribution) -> Tensors:
        assert isinstance(distribution, StateNoise)
        return (distribution.network_output,)

    def choose(self, outputs: Tensors, deterministic: bool) -> Tensor:
        return self._gaussian.choose(self.parts(outputs), deterministic).tanh()

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        return self._gaussian.log_prob(self.parts(outputs), actions)

    def entropy(self, outputs: Tensors) -> Tensor:
        return self._gaussian.entropy(self.parts(outputs))

    def kl(self, old: Tensors, new: Tensors) -> Tensor:
        return self._gaussian.kl(self.parts(old), self.parts(new))

    def fisher(self, outputs: Tensors) -> OutputHessian:
        log_std = self.parts(outputs)[1].detach()
        bound_derivative = 1 - ((log_std - LOG_STD_MIDDLE) / LOG_STD_HALF_RANGE).square()
        diagonal = torch.cat([(-2 * log_std).exp(), 2 * bound_derivative.square()], -1) / len(log_std)
        return lambda changes: (changes[0] * diagonal,)


class Categorical(Head):
    """One or several discrete actions. The output is their logits, concatenated."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = [int(size) for size in sizes]

    def outputs(self, distribution: sb3.Distribution) -> Tensors:
        parts = distribution.distribution
        logits = [part.logits for part in (parts if isinstance(parts, list) else [parts])]  # type: ignore[attr-defined]
        return (torch.cat(logits, -1).clamp_min(_MASKED_LOGIT),)

    def choose(self, outputs: Tensors, deterministic: bool) -> Tensor:
        parts = self._log_probs(outputs)
        return torch.cat([p.argmax(-1, keepdim=True) if deterministic else p.exp().multinomial(1) for p in parts], -1)

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        pairs = zip(self._log_probs(outputs), actions.long().split(1, -1), strict=True)
        return torch.cat([log_probs.gather(-1, action) for log_probs, action in pairs], -1).sum(-1)

    def entropy(self, outputs: Tensors) -> Tensor:
        log_probs = torch.cat(self._log_probs(outputs), -1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def kl(self, old: Tensors, new: Tensors) -> Tensor:
        old_log_probs = torch.cat(self._log_probs(old), -1)
        new_log_probs = torch.cat(self._log_probs(new), -1)
        return (old_log_probs.exp() * (old_log_probs - new_log_probs)).sum(-1)

    def fisher(self, outputs: Tensors) -> OutputHessian:
        probabilities = [log_probs.detach().exp() for log_probs in self._log_probs(outputs)]

        def multiply(changes: Tensors) -> Tensors:
            pairs = zip(probabilities, changes[0].split(self.sizes, -1), strict=True)
            parts = [p * (change - (p * change).sum(-1, keepdim=True)) for p, change in pairs]
            return (torch.cat(parts, -1) / len(changes[0]),)

        return multiply

    def _log_probs(self, outputs: Tensors) -> list[Tensor]:
        return [logits.log_softmax(-1) for logits in outputs[0].split(self.sizes, -1)]


class Bernoulli(Head):
    """Independent binary actions. The output has a logit for each."""

    def outputs(self, distribution: sb3.Distribution) -> Tensors:
        assert isinstance(distribution.distribution, torch.distributions.Bernoulli)
        return (distribution.distribution.logits.clamp(_MASKED_LOGIT, -_MASKED_LOGIT),)

    def choose(self, outputs: Tensors, deterministic: bool) -> Tensor:
        return (outputs[0] > 0).to(outputs[0]) if deterministic else outputs[0].sigmoid().bernoulli()

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        return logsigmoid(outputs[0] * (2 * actions - 1)).sum(-1)

    def entropy(self, outputs: Tensors) -> Tensor:
        log_probs = logsigmoid(torch.cat([outputs[0], -outputs[0]], -1))
        return -(log_probs.exp() * log_probs).sum(-1)

    def kl(self, old: Tensors, new: Tensors) -> Tensor:
        old_log_probs, new_log_probs = (logsigmoid(torch.cat([logits, -logits], -1)) for (logits,) in (old, new))
        return (old_log_probs.exp() * (old_log_probs - new_log_probs)).sum(-1)

    def fisher(self, outputs: Tensors) -> OutputHessian:
        logits = outputs[0].detach()
        variance = logits.sigmoid() * (-logits).sigmoid() / len(logits)
        return lambda changes: (changes[0] * variance,)


def head_for(distribution: sb3.Distribution) -> Head:
    if isinstance(head := getattr(distribution, "head", None), Head):
        return head
    if isinstance(distribution, StateNoise):
        return SquashedGaussian()
    if isinstance(distribution, sb3.StateDependentNoiseDistribution):
        return Gaussian(squashed=distribution.bijector is not None)
    if isinstance(distribution, sb3.DiagGaussianDistribution):
        return Gaussian(squashed=isinstance(distribution, sb3.SquashedDiagGaussianDistribution))
    if isinstance(distribution, sb3.CategoricalDistribution):
        return Categorical([distribution.action_dim])
    if isinstance(distribution, sb3.MultiCategoricalDistribution):
        return Categorical(distribution.action_dims)
    if isinstance(distribution, sb3.BernoulliDistribution):
        return Bernoulli()
    raise UserError(f"curvrl does not know the Fisher matrix of a {type(distribution).__name__}.")
