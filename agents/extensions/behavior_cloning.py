"""Keeps an inherited actor near the actions that it came with, while a new critic would lead it astray.

See Fujimoto and Gu, A Minimalist Approach to Offline Reinforcement Learning.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from curvrl.agents.models.encoders import EncoderInputs
from curvrl.agents.natural_step.objective import Measure
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.constants import OffPolicyConstants
from curvrl.agents.recipe.schedule import Schedule
from curvrl.curvature.base import Tensors


class CloningRegulariser:
    """Clones a frozen copy of the inherited actor on every replayed state, with a weight that fades.

    Attributes:
        is_active: True from when weights are inherited until the weight has faded.
    """

    def __init__(self, constants: OffPolicyConstants, is_active: bool = False) -> None:
        self._constants = constants
        self.is_active = is_active
        self._inherited: nn.Module | None = None
        self._fade_start = 0

    def follow_run(self, policy: Policy, schedule: Schedule) -> None:
        """Call before each update. The first call copies the actor. The fade starts when its wait ends."""
        if not self.is_active:
            return
        if self._inherited is None or schedule.is_waiting:
            self._fade_start = schedule.steps
        if self._inherited is None:
            self._inherited = _FrozenActor(policy)
        if self._faded_share(schedule) >= 1:
            self.is_active = False
            self._inherited = None

    def regularised(
        self,
        objective: Measure,
        cloning: Callable[[Tensor, Tensor], Tensor],
        inherited_outputs: Tensor,
        outputs: Tensors,
        schedule: Schedule,
        noise_std: float,
    ) -> Measure:
        """`objective`, plus `cloning` of the inherited outputs with a coefficient that suits the objective's gradient.

        That coefficient also fades by the end of a short run, but not below a floor, since the critic has then seen too
        little to judge other actions. As in a KL bound, the floor is lower if the inherited `noise_std` is wide.
        """
        constants = self._constants
        tracked = outputs[0].detach().requires_grad_()
        (gradient,) = torch.autograd.grad(objective((tracked,)).sum(), tracked)
        faded = self._faded_share(schedule)
        weight = constants.cloning_weight * (1 - max(faded, schedule.progress)) ** 2
        narrowness = (constants.narrow_std / max(noise_std, constants.narrow_std)) ** 2
        floor = constants.least_cloning_weight * narrowness * (1 - faded) ** 2
        coefficient = max(weight, floor) * float(gradient.square().mean().sqrt())
        return lambda outputs: objective(outputs) + coefficient * cloning(outputs[0], inherited_outputs)

    @torch.no_grad()
    def inherited_outputs(self, policy: Policy, inputs: EncoderInputs) -> Tensor:
        assert self._inherited is not None
        return self._inherited(policy, inputs)

    def state_dict(self) -> dict[str, Any]:
        weights = None if self._inherited is None else dict(self._inherited.state_dict())
        return {"is_active": self.is_active, "fade_start": self._fade_start, "inherited": weights}

    def load_state_dict(self, state: dict[str, Any], policy: Policy) -> None:
        self.is_active = bool(state["is_active"])
        self._fade_start = int(state["fade_start"])
        self._inherited = None
        if state["inherited"] is not None:
            self._inherited = _FrozenActor(policy)
            self._inherited.load_state_dict(state["inherited"])

    def _faded_share(self, schedule: Schedule) -> float:
        return min(max(schedule.steps - self._fade_start, 0) / self._constants.cloning_steps, 1)


class _FrozenActor(nn.Module):
    """A copy of the actor and its encoder, with the observation statistics that they had."""

    mean: Tensor
    gain: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(policy.state_encoder).requires_grad_(False)
        self.layers = copy.deepcopy(policy.actor).requires_grad_(False)
        if self.encoder.extraction is None:  # an extractor holds its own statistics
            mean, gain = _statistics(policy)
            self.register_buffer("mean", mean)
            self.register_buffer("gain", gain)

    def forward(self, policy: Policy, inputs: EncoderInputs) -> Tensor:
        if self.encoder.extraction is None:
            inputs = inputs._replace(observations=self._restandardised(policy, inputs.observations))
        return self.layers(self.encoder.for_actor(self.encoder.encode(inputs)))

    def _restandardised(self, policy: Policy, obs: Tensor) -> Tensor:
        """From the policy's present statistics to those of the copy."""
        mean, gain = _statistics(policy)
        centred = torch.where(gain > 0, obs / gain, 0) + (mean - self.mean)
        clip = policy.as_tensor(policy.statistics()[2])
        return (centred * self.gain).clamp(-clip, clip)


def _statistics(policy: Policy) -> tuple[Tensor, ...]:
    """The mean and the gain of each feature."""
    return tuple(policy.as_tensor(part).expand(policy.encoder.size).clone() for part in policy.statistics()[:2])
