"""The value network's Adam, without two costs that matter to a small network."""

import inspect
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from curvrl.curvature.layout import Layout

_NEGLIGIBLE = 1e-25


class Adam(torch.optim.Adam):
    """torch's Adam, with the same state. A file of `policy.save` holds this name."""

    # torch hides these from its compiler by a wrapper that imports the compiler, which takes as long as torch itself.
    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Adam.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Adam.load_state_dict)

    def can_descend(self, layout: Layout) -> bool:
        """Whether nothing has been added to it, and it has stepped all of these parameters equally often."""
        is_watched = "step" in vars(self) or self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        is_variant = any(map(self.param_groups[0].get, ("amsgrad", "maximize", "decoupled_weight_decay")))
        counts = {float(self.state.get(parameter, {}).get("step", 0)) for parameter in layout.parameters}
        return not (is_watched or is_variant) and len(self.param_groups) == len(counts) == 1

    def descend(
        self,
        layout: Layout,
        gradients: Callable[[Sequence[Tensor], Tensor], Sequence[Tensor]],
        batches: Iterable[Tensor],
    ) -> None:
        """A step for each batch, on one vector: the bookkeeping of `step` would outweigh the gradient.

        `gradients` takes a value for each parameter, and a batch.
        """
        group, states = self.param_groups[0], [self.state[parameter] for parameter in layout.parameters]
        for state, own in zip(states, layout.parameters, strict=True):
            if not state:
                state.update(step=own.new_zeros((), dtype=torch.float32))
                state.update(exp_avg=torch.zeros_like(own), exp_avg_sq=torch.zeros_like(own))
        kept = [layout.parameters, *([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))]
        (beta1, beta2), count = group["betas"], float(states[0]["step"])
        with torch.inference_mode():
            flat, mean, square = (layout.join(parts) for parts in kept)
            values = layout.split(flat)
            for batch in batches:
                count += 1
                gradient = torch.cat([part.view(-1) for part in gradients(values, batch)])
                if group["weight_decay"]:
                    gradient.add_(flat, alpha=group["weight_decay"])
                mean.lerp_(gradient, 1 - beta1)
                square.lerp_(gradient.mul_(gradient), 1 - beta2)
                warmth = (1 - beta2**count) ** 0.5
                rate = warmth * group["lr"] / (1 - beta1**count)
                flat.addcdiv_(mean, square.sqrt().add_(warmth * group["eps"]), value=-rate)
            # The mean of a dead unit's gradient decays into subnormal numbers, which are very slow to compute with.
            mean.masked_fill_(mean.abs() < _NEGLIGIBLE, 0)
        with torch.no_grad():
            for parts, vector in zip(kept, (flat, mean, square), strict=True):
                for part, value in zip(parts, layout.split(vector), strict=True):
                    part.copy_(value)
        for state in states:
            state["step"].fill_(count)
