"""A torch module's layers, run by the compiled loops where those know them, and by torch otherwise."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curvrl.dense.network import AdamSettings, Dense, Pass


class Adam(torch.optim.Adam):
    """torch's, whose steps a `Stack` may take in its place. A file of SB3's `policy.save` holds this name."""

    # torch hides these from its compiler by a wrapper that imports the compiler, which takes as long as torch itself.
    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Adam.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Adam.load_state_dict)
    is_watched = False

    def register_step_pre_hook(self, hook: Any) -> Any:
        self.is_watched = True
        return super().register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> Any:
        self.is_watched = True
        return super().register_step_post_hook(hook)


class Stack:
    """It takes and gives NumPy arrays, and computes with the modules' weights as they are at each call."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = nn.Sequential(*modules)
        self.parameters = list(self.modules.parameters())
        self.dense = Dense.recognise(list(self.modules))
        if self.dense and self.dense.size != sum(own.numel() for own in self.parameters):  # tied weights
            self.dense = None

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        if self.dense:
            return self.dense(_read(self.parameters), inputs)
        with torch.no_grad():
            return self.modules(self.tensor(inputs)).numpy(force=True)

    def slopes(self, inputs: np.ndarray) -> np.ndarray:
        """Those of the outputs' sum, at the inputs."""
        if self.dense:
            done = Pass(self.dense, _read(self.parameters), inputs)
            return done.pull_to_inputs(np.ones_like(done.outputs))
        with torch.enable_grad():
            outputs = self.modules(tracked := self.tensor(inputs).requires_grad_())
            return torch.autograd.grad(outputs.sum(), tracked)[0].numpy(force=True)

    def regress(
        self,
        optimizer: torch.optim.Optimizer,
        inputs: np.ndarray,
        targets: np.ndarray,
        chosen: np.ndarray,
        batches: Sequence[np.ndarray],
    ) -> float:
        """A step for each batch of rows, on the squared error of each row's `chosen` output. Gives its mean."""
        if not (self.dense and self.is_compiled_with(optimizer)):
            x, y = self.tensor(inputs), self.tensor(targets)
            picks = torch.as_tensor(chosen, device=x.device).long()[:, None]
            trained = [own for own in self.parameters if own.requires_grad]
            return descend(
                optimizer, trained, lambda rows: self.modules(x[rows]).gather(1, picks[rows])[:, 0] - y[rows], batches
            )
        group, states = optimizer.param_groups[0], [optimizer.state[own] for own in self.parameters]
        for state, own in zip(states, self.parameters, strict=True):
            if not state:
                state.update(step=own.new_zeros(()), exp_avg=torch.zeros_like(own), exp_avg_sq=torch.zeros_like(own))
        kept = [self.parameters, *([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))]
        flats, count = [_read(tensors) for tensors in kept], float(states[0]["step"])
        decays = (0, group["weight_decay"]) if group.get("decoupled_weight_decay") else (group["weight_decay"], 0)
        adam = AdamSettings(group["lr"], *group["betas"], group["eps"], *decays)  # type: ignore[call-arg]
        order = np.concatenate(batches), np.cumsum([len(rows) for rows in batches])
        loss = self.dense.regress(flats, inputs, targets, chosen, order, count, adam)
        for tensors, flat in zip(kept, flats, strict=True):
            _write(tensors, flat)
        for state in states:
            state["step"].fill_(count + len(batches))
        return loss

    def follow(self, other: "Stack", share: float) -> None:
        """Move this share of the way to another's weights."""
        for own, leading in zip(self.parameters, other.parameters, strict=True):
            own.data.lerp_(leading.data, share)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values).to(self.parameters[0])

    def is_compiled_with(self, optimizer: torch.optim.Optimizer) -> bool:
        """It must be plain Adam, with nothing added, and have stepped all of these weights equally often."""
        if type(optimizer) is not Adam or optimizer.is_watched or "step" in vars(optimizer):  # a scheduler wraps that
            return False
        group, *others = optimizer.param_groups
        counts = {float(optimizer.state.get(own, {}).get("step", 0)) for own in self.parameters}
        is_trained = all(own.requires_grad for own in self.parameters)
        return (
            bool(self.dense)
            and is_trained
            and len(counts) == 1
            and not (others or group["amsgrad"] or group["maximize"])
        )


def descend(
    optimizer: torch.optim.Optimizer,
    parameters: Sequence[Tensor],
    errors: Callable[[Tensor], Tensor],
    batches: Sequence[np.ndarray],
) -> float:
    """Plain torch's steps on the mean square of each batch's `errors`, which change only `parameters`."""
    optimizer.zero_grad()
    losses = []
    for rows in batches if parameters else ():
        loss = errors(torch.as_tensor(rows, device=parameters[0].device)).square().mean()
        loss.backward(inputs=list(parameters))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return float(sum(losses)) / len(batches)


def _read(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([own.detach().numpy() for own in tensors], axis=None)


def _write(tensors: Sequence[Tensor], flat: np.ndarray) -> None:
    start = 0
    for own in tensors:
        own.detach().numpy()[...] = flat[start : (start := start + own.numel())].reshape(own.shape)
