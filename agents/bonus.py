"""What the objective holds besides the advantages."""

from dataclasses import dataclass

from torch import Tensor

from curvrl.agents.heads import Head
from curvrl.curvature.base import Tensors


@dataclass(frozen=True)
class Bonus:
    """The entropy, less a penalty on mean actions beyond `bounds`.

    Out there every sampled action is clipped to the same value, so no advantage would bring the mean back.
    """

    ent_coef: float = 0.0
    bound_coef: float = 0.0
    bounds: tuple[Tensor, Tensor] | None = None

    def __call__(self, head: Head, outputs: Tensors) -> Tensor:
        bonus = self.ent_coef * head.entropy(outputs).mean()
        if self.bounds is None:
            return bonus
        excess = outputs[0] - outputs[0].detach().clamp(*self.bounds)
        return bonus - self.bound_coef * excess.square().sum(-1).mean()
