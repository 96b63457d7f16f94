"""A policy as one ONNX graph, from raw observations to the environment's actions."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from curvrl.agents.heads import Categorical, masked
from curvrl.agents.normaliser import Normaliser, statistics_of
from curvrl.agents.policy import Policy, each
from curvrl.agents.support import encode_space
from curvrl.common.files import atomic_write
from curvrl.errors import TrainingError, import_extra, require

_CHECKS = 64
_TOLERANCE = 1e-4  # of an action's range


def export(policy: Policy, raw_space: Any, has_masks: bool, path: Path, run: dict[str, Any]) -> None:
    """Write the file only once onnxruntime has given the policy's own actions."""
    runtime = [import_extra(name, "onnx") for name in ("onnxscript", "onnxruntime")][-1]
    is_dict = isinstance(raw_space, spaces.Dict)
    observations, masks = _examples(policy, raw_space, has_masks)
    inputs = dict(observations) if is_dict else {"observation": observations}
    inputs |= {} if masks is None else {"action_masks": masks}
    tensors = tuple(torch.as_tensor(part[:2], device=policy.network.device) for part in inputs.values())
    with _for_tracing():
        program = torch.onnx.export(
            _Graph(policy, raw_space, has_masks).eval(),
            tensors,
            input_names=list(inputs),
            output_names=["action" if "action" not in inputs else "next_action"],
            dynamic_shapes=(tuple({0: torch.export.Dim("batch")} for _ in inputs),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    described = {
        "observation_space": encode_space(raw_space),
        "action_space": encode_space(policy.action_space),
        "run": run,
    }
    for key, value in described.items():
        model.metadata_props.add(key=key, value=json.dumps(value, default=_plain))

    data = model.SerializeToString()
    actions = runtime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
    expected = policy.predict(policy.seen(observations), deterministic=True, action_masks=masks)[0]
    space = policy.action_space
    slack = _TOLERANCE * (space.high - space.low) if isinstance(space, spaces.Box) else 0
    if actions.shape != expected.shape or not (np.abs(actions - expected) <= slack).all():
        raise TrainingError(f"The ONNX graph does not give the policy's actions, so {path} was not written.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(data)


class _Graph(nn.Module):
    def __init__(self, policy: Policy, raw_space: Any, has_masks: bool) -> None:
        super().__init__()
        self.network, self._policy, self._has_masks = policy.network, policy, has_masks
        self._keys = list(raw_space) if isinstance(raw_space, spaces.Dict) else [None]
        self.outer: nn.Module = nn.Identity()
        statistics = {} if policy.outer is None else statistics_of(policy.outer, policy.observation_space)
        require(
            statistics is not None, "A VecNormalize can be exported only if it normalises every vector and no image."
        )
        if statistics:
            self.outer = Normaliser(policy.observation_space).to(policy.network.device)
            self.outer.load_state_dict(statistics)

    def forward(self, *inputs: Tensor) -> Tensor:
        policy, space, parts = self._policy, self._policy.action_space, {}
        for key, part in zip(self._keys, inputs, strict=False):
            seen: Any = policy.observation_space if key is None else policy.observation_space[key]  # type: ignore[index]
            if part.shape[1:] != seen.shape:  # an image with its channels last
                part = part.permute(0, 3, 1, 2)
            parts[key] = part - part.new_tensor(seen.start) if hasattr(seen, "start") else part.float()
        distribution = self.network.get_distribution(self.outer(parts.get(None, parts)))
        if isinstance(head := policy.head, Categorical):
            outputs = masked(head.outputs(distribution), inputs[-1] if self._has_masks else None)
            chosen = torch.stack([logits.argmax(-1) for logits in outputs[0].split(head.sizes, -1)], -1)
            return chosen.reshape(-1, *space.shape or ()) + chosen.new_tensor(space.start)  # type: ignore[attr-defined]
        actions = distribution.mode().reshape(-1, *space.shape or ())
        if not isinstance(space, spaces.Box):
            return actions
        low, high = actions.new_tensor(space.low), actions.new_tensor(space.high)
        return low + (actions + 1) * (high - low) / 2 if self.network.squash_output else actions.clamp(low, high)


def _examples(policy: Policy, raw_space: Any, has_masks: bool) -> tuple[Any, np.ndarray | None]:
    """Observations in the graph's own types, and masks that allow some action."""
    space, random = deepcopy(raw_space), np.random.default_rng(0)
    space.seed(0)

    def batch(*rows: Any) -> np.ndarray:
        stacked = np.stack(rows)
        return stacked.clip(-1e4, 1e4).astype(np.float32) if stacked.dtype.kind == "f" else stacked

    observations = each(batch, *(space.sample() for _ in range(_CHECKS)))
    if not (has_masks and isinstance(policy.head, Categorical)):
        return observations, None
    scores = [random.random((_CHECKS, size)) for size in policy.head.sizes]
    return observations, np.hstack([own >= own.max(1, keepdims=True) / 2 for own in scores])


def _plain(value: Any) -> Any:
    """Bounds as JSON, which has no infinity. One number stands for equal ones."""
    array: Any = np.asarray(value)
    array = array.flat[0] if array.size > 64 and (array == array.flat[0]).all() else array
    plain = np.array(array, object)
    plain[~np.isfinite(array)] = None
    return plain.tolist()


@contextmanager
def _for_tracing() -> Iterator[None]:
    """The distributions' checks read values, which a trace has none of; and the exporter is talkative."""
    validates, level = torch.distributions.Distribution._validate_args, logging.root.manager.disable
    try:
        torch.distributions.Distribution.set_default_validate_args(False)
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
        logging.disable(level)
