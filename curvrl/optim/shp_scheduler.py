"""A learning rate for SGD from Stochastic Hessian Projection (Duersch and Catanach)."""

import copy
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from curvrl.errors import require
from curvrl.linalg import project_hessian

# The pause after a window is skipped while the rate grows at its maximum. Ten skips can raise a rate that is far too
# low. A limit is needed because the rate keeps growing as a loss nears zero, so recording would never pause.
_MAX_SKIPPED_RESTS = 10


class SHPScheduler(LRScheduler):
    """Sets SGD's rate to `1 / (2 h_max)`, with `h_max` estimated from the last `window` steps.

    Call `step()` after every `optimizer.step()`. The scheduler holds two vectors of the model's size
    for each step of the window. With several parameter groups, the fastest gets this rate and the
    others keep their ratio to it.

    Args:
        window: the steps that one estimate is made from. Keep it at 100 or more for noisy gradients: a short
            window reads their noise as curvature, and the rate then stalls or sinks.
        rank: the dimension of the subspace that the Hessian is projected onto.
        max_growth: the largest factor by which one window can raise the rate.
        rest: the steps left unrecorded after each window. It defaults to six windows, which cuts the cost of a long
            run to a seventh. The first ten windows that raise the rate by `max_growth` are followed by no rest.

    Attributes:
        h_max: the last estimate, or None before the first.
    """

    def __init__(
        self,
        optimizer: torch.optim.SGD,
        window: int = 240,
        *,
        rank: int = 3,
        max_growth: float = 2.0,
        rest: int | None = None,
    ) -> None:
        require(isinstance(optimizer, torch.optim.SGD), "SHPScheduler schedules torch.optim.SGD only.")
        require(not any(group["maximize"] for group in optimizer.param_groups), "SHPScheduler needs maximize=False.")
        require(1 <= rank < window, f"rank must be from 1 to window - 1, but is {rank} with a window of {window}.")
        require(max_growth > 1, f"max_growth must be above 1, but is {max_growth}.")
        require(rest is None or rest >= 0, f"rest must not be negative, but is {rest}.")
        self.window = window
        self.rank = rank
        self.max_growth = max_growth
        self.rest = 6 * window if rest is None else rest
        self.h_max: float | None = None
        self._position = 0  # the row that the next step fills; negative while resting
        self._factor = 1.0
        self._skipped_rests = 0
        self._tracked = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        require(not any(p.is_complex() for p in self._tracked), "SHPScheduler cannot schedule complex parameters.")
        self._allocate()
        # The gradient may be cleared before step() is called, so the optimizer's own step is recorded.
        optimizer.register_step_pre_hook(self._record_parameters)
        optimizer.register_step_post_hook(self._record_gradients)
        super().__init__(optimizer)

    def step(self) -> None:  # type: ignore[override]
        self._factor = 1.0
        if self._position >= self.window:
            self._factor = self._estimate_factor()
            skips_rest = self._factor == self.max_growth and self._skipped_rests < _MAX_SKIPPED_RESTS
            if skips_rest:
                self._skipped_rests += 1
                self._position = 0
            else:
                self._position = -self.rest
        super().step()

    def get_lr(self) -> list[float | Tensor]:
        return [group["lr"] * self._factor for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        state = {key: value for key, value in super().state_dict().items() if key not in ("_tracked", "_rows")}
        filled = max(self._position, 0)
        return copy.deepcopy({**state, "_history": self._history[:, :filled].clone()})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        history = state.pop("_history")
        saved_origins = state.pop("_origin")
        super().load_state_dict(state)
        del self._history, self._rows
        self._allocate()
        self._history[:, : history.shape[1]] = history
        for origin, saved_origin in zip(self._origin, saved_origins, strict=True):
            origin.copy_(saved_origin)

    def _allocate(self) -> None:
        """Allocate the `(2, window, n_params)` history of parameters and gradients, with a view for each tensor."""
        first = self._tracked[0]
        dtype = torch.promote_types(first.dtype, torch.float32)  # torch has no QR in half precision
        sizes = [parameter.numel() for parameter in self._tracked]
        needed = 2 * self.window * sum(sizes) * dtype.itemsize
        free = torch.cuda.mem_get_info(first.device)[0] if first.is_cuda else psutil.virtual_memory().available
        require(
            needed <= free,
            f"A window of {self.window} steps needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
            f"Use a window below {self.window * free // needed}.",
        )
        self._history = first.new_empty(2, self.window, sum(sizes), dtype=dtype)
        self._origin = [torch.zeros_like(parameter) for parameter in self._tracked]
        self._rows = [
            part.unflatten(-1, parameter.shape or (1,))
            for part, parameter in zip(self._history.split(sizes, dim=-1), self._tracked, strict=True)
        ]

    def _record_parameters(self, *_: object) -> None:
        if not 0 <= self._position < self.window:
            return
        for parameter, origin, rows in zip(self._tracked, self._origin, self._rows, strict=True):
            if self._position == 0:
                origin.copy_(parameter.detach())
            row = rows[0, self._position].view(parameter.shape)
            torch.sub(parameter.detach(), origin, out=row)  # differences lose less precision in float32

    def _record_gradients(self, *_: object) -> None:
        if 0 <= self._position < self.window:
            for parameter, rows in zip(self._tracked, self._rows, strict=True):
                rows[1, self._position] = 0 if parameter.grad is None else parameter.grad.detach().to_dense()
        self._position = min(self._position + 1, self.window)

    def _estimate_factor(self) -> float:
        """The factor by which the full window changes the rate."""
        groups = self.optimizer.param_groups
        h_max = project_hessian(self._history[0], self._history[1], self.rank, self.last_epoch).h_max
        rate = max(float(group["lr"]) for group in groups)
        if h_max is None or rate == 0:
            return 1.0
        self.h_max = h_max + max(group["weight_decay"] for group in groups)
        return min(1 / (2 * self.h_max * rate), self.max_growth)
