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

from curvrl.agents.policy.heads import masked
from curvrl.agents.policy.normaliser import keyed
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.predicting import predict
from curvrl.agents.policy.spaces import encode_space, name_of
from curvrl.agents.sb3.algorithm import Surroundings
from curvrl.agents.sb3.vec_normalize import as_normaliser
from curvrl.common.files import atomic_write
from curvrl.envs.pool.spaces import CHOICES, leaf, leaves, nested
from curvrl.errors import TrainingError, import_extra, require

_CHECKS = 64
_TOLERANCE = 1e-4  # of an action's range


def export(policy: Policy, around: Surroundings, path: Path, run: dict[str, Any]) -> None:
    """Write the file only once onnxruntime has given the policy's own actions. `policy` is on the CPU."""
    _, onnx, runtime = (import_extra(name, "onnx") for name in ("onnxscript", "onnx", "onnxruntime"))
    wrappers = around.actions or {}
    require(
        "refused" not in wrappers,
        f"The wrapper {wrappers.get('refused')} changes actions in a way that cannot be put in the graph.",
    )
    graph = _Graph(policy, around).eval()
    observations, inputs = _examples(policy, around)
    with _for_tracing():
        program = torch.onnx.export(
            graph,
            tuple(torch.as_tensor(part[:2]) for part in inputs.values()),
            dynamic_shapes=(tuple({0: torch.export.Dim("batch")} for _ in inputs),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    space = wrappers.get("space", policy.action_space)
    outputs = [name_of(path) or "action" for path, _ in leaves(space)] + ["next_state"] * bool(policy.state_size)
    model = _named(
        onnx, program.model_proto, [*inputs, *(f"next_{name}" if name in inputs else name for name in outputs)]
    )
    described = {
        "observation_space": encode_space(_without(around.raw_space, iter(policy.is_hidden))),
        "action_space": encode_space(space),
        "run": run,
        "action_repeat": around.action_repeat,
        "robot": around.robot,
    }
    for key, value in described.items():
        if value is not None:
            model.metadata_props.add(key=key, value=json.dumps(value, default=_plain))

    data = model.SerializeToString()
    found = runtime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(None, inputs)
    for (_, part), ours, theirs in zip(leaves(space), found, _expected(graph, observations, inputs), strict=False):
        is_float = isinstance(part, spaces.Box) and part.dtype.kind == "f"
        slack = _TOLERANCE * np.where(np.isfinite(width := part.high - part.low), width, 1) if is_float else 0
        # Rounding may tip a choice that is all but even.
        if ours.shape != theirs.shape or np.mean(np.abs(ours - theirs.astype(float)) <= slack) < (
            1 if is_float else 0.95
        ):
            raise TrainingError(f"The ONNX graph does not give the policy's actions, so {path} was not written.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(data)


class _Graph(nn.Module):
    """Its inputs are the observation's leaves that the actor sees, and then any masks and any state."""

    def __init__(self, policy: Policy, around: Surroundings) -> None:
        super().__init__()
        self.network = policy.network
        self.policy = policy
        self.around = around
        has_outer = around.outer and around.outer["observations"] != {}
        self.outer = as_normaliser(around.outer, policy) if around.outer and has_outer else None

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        policy = self.policy
        parts = self.policy.parts
        given = iter(inputs)
        count = inputs[0].shape[0]
        seen: dict[Any, Tensor] = {}
        for (_, raw), (key, wanted), is_hidden in zip(
            leaves(self.around.raw_space), keyed(self.network.observation_space), policy.is_hidden, strict=True
        ):
            part = (
                inputs[0].new_zeros(count, *raw.shape) + int(np.max(getattr(raw, "start", 0)))
                if is_hidden
                else next(given)
            )
            if (len(raw.shape) == 3 and raw.shape != wanted.shape and not isinstance(raw, CHOICES)) or (
                key is not None and raw.shape != policy.encoder.leaves[len(seen)][1].shape
            ):  # an image with its channels last
                part = part.permute(0, 3, 1, 2)
            part = (
                (part.long() - torch.as_tensor(raw.start).long()).clamp_min(0)
                if isinstance(raw, CHOICES)
                else part.float()
            )
            seen[key] = part.reshape(count, *wanted.shape)
        masks = next(given) if self.around.is_masked else None
        with policy.remembering(next(given, None)) as states:
            distribution = self.network.get_distribution(self.normalised(seen.get(None, seen)))
        if masks is None:
            rows = distribution.mode().reshape(count, -1).float()
        else:
            masks = torch.cat(
                [masks.new_ones(count, parts.n_continuous), masks, masks.new_ones(count, parts.n_binary)], 1
            )
            rows = policy.head.choose(masked(policy.head.outputs(distribution), masks), True).float()
        if self.network.squash_output:
            rows = rows.new_tensor(parts.high / 2 + parts.low / 2) + rows * rows.new_tensor(
                parts.high / 2 - parts.low / 2
            )
        actions = [
            _in_space(rows[:, place].reshape(count, *space.shape), space, counts_from_zero=True)
            for space, place in parts.places
        ]
        return *self.unwrapped(actions), *states[2:]

    def normalised(self, seen: Any) -> Any:
        if self.outer is None or not self.around.outer:
            return seen
        if isinstance(seen, dict):  # whose choices the network has yet to turn into indicators
            boxes = {key: part for key, part in seen.items() if part.is_floating_point()}
            blanks = {key: torch.zeros(1, size) for key, size in self.outer.sizes.items()}
            return seen | {key: part for key, part in self.outer(blanks | boxes).items() if key in boxes}
        frames = seen.reshape(seen.shape[0], self.around.outer["frames"], -1)
        # A VecFrameStack fills an episode's start with zeros, which are not normalised.
        is_real = (frames != 0).any(2, keepdim=True) | (frames.shape[1] == 1)
        return (self.outer(seen).view_as(frames) * is_real).view_as(seen)

    def unwrapped(self, actions: list[Tensor]) -> list[Tensor]:
        """Through the wrappers, to the environment's own actions."""
        if "steps" not in (wrappers := self.around.actions or {}):
            return actions
        (action,) = actions
        for step in wrappers["steps"]:
            ((kind, values),) = step.items()
            if kind == "table":
                action = torch.as_tensor(values)[
                    action.long() - int(getattr(self.policy.action_space, "start", 0)) * (step is wrappers["steps"][0])
                ]
            else:
                first, second = (torch.as_tensor(own, dtype=torch.float32) for own in values)
                action = action * first + second if kind == "affine" else action.float().clamp(first, second)
        return [_in_space(action.float().reshape(action.shape[0], *wrappers["space"].shape), wrappers["space"])]


def _in_space(values: Tensor, space: Any, counts_from_zero: bool = False) -> Tensor:
    if not isinstance(space, spaces.Box):
        start = np.asarray(getattr(space, "start", 0) * counts_from_zero)
        return (values.round().long() + torch.as_tensor(start).long()).to(
            torch.as_tensor(np.zeros((), space.dtype)).dtype
        )
    low = space.low.astype(np.float32)
    high = space.high.astype(np.float32)
    low, high = (
        np.where(low < space.low, np.nextafter(low, high), low),
        np.where(high > space.high, np.nextafter(high, low), high),
    )
    values = (values if space.dtype.kind == "f" else values.round()).clamp(torch.as_tensor(low), torch.as_tensor(high))
    return values if space.dtype.kind == "f" else values.to(torch.as_tensor(np.zeros((), space.dtype)).dtype)


def _examples(policy: Policy, around: Surroundings) -> tuple[Any, dict[str, np.ndarray]]:
    """Observations, and the graph's inputs for them: with masks that allow some action, and a state."""
    random = np.random.default_rng(0)
    parts = []
    inputs = dict[str, np.ndarray]()
    for (path, space), is_hidden in zip(leaves(deepcopy(around.raw_space)), policy.is_hidden, strict=True):
        space.seed(0)
        if isinstance(space, spaces.Box) and space.dtype.kind == "f":
            parts.append(
                (3 * random.standard_normal((_CHECKS, *space.shape))).clip(space.low, space.high).astype(np.float32)
            )
        else:
            parts.append(np.stack([space.sample() for _ in range(_CHECKS)]))
        inputs |= {} if is_hidden else {name_of(path) or "observation": parts[-1]}
    if around.is_masked:
        scores = [random.random((_CHECKS, size)) for size in policy.parts.counts]
        inputs[_unused("action_masks", inputs)] = np.hstack([own >= own.max(1, keepdims=True) / 2 for own in scores])
    if policy.state_size:
        inputs[_unused("state", inputs)] = random.uniform(-1, 1, (_CHECKS, policy.state_size)).astype(np.float32)
    return nested(around.raw_space, iter(parts)), inputs


def _expected(graph: _Graph, observations: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """By `predict`, with the statistics and the wrappers applied outside any graph."""
    policy = graph.policy
    extra = list(inputs.values())[graph.policy.is_hidden.count(False) :]
    found = zip(leaves(graph.around.raw_space), policy.encoder.leaves, strict=True)
    parts = [
        leaf(observations, path).transpose(0, 3, 1, 2) if raw.shape != own.shape else leaf(observations, path)
        for (path, raw), (_, own) in found
    ]
    seen = nested(policy.observation_space, iter(parts))
    if graph.outer is not None:
        seen = graph.normalised(
            {key: torch.as_tensor(own) for key, own in seen.items()}
            if isinstance(seen, dict)
            else torch.as_tensor(seen)
        )
    actions = predict(
        policy,
        seen,
        extra[-1:] if policy.state_size else None,
        None,
        True,
        extra[0] if graph.around.is_masked else None,
    )[0]
    columns = [
        torch.as_tensor(np.array([leaf(own, path) for own in actions])) for path, _ in leaves(policy.action_space)
    ]
    return [own.numpy() for own in graph.unwrapped(columns)]


def _named(onnx: Any, model: Any, names: list[str]) -> Any:
    """With these names for its inputs and outputs, which no inner value can share, and nothing of this machine."""
    model = onnx.compose.add_prefix(model, "curvrl.")
    graph = model.graph
    for output in graph.output:  # one value may be two outputs, or an input too
        graph.node.append(onnx.helper.make_node("Identity", [output.name], [name := f"curvrl.out{len(graph.node)}"]))
        output.name = name
    new = {own.name: name for own, name in zip([*graph.input, *graph.output], names, strict=True)}
    for node in graph.node:
        node.input[:], node.output[:] = ([new.get(name, name) for name in own] for own in (node.input, node.output))
    for own in (*graph.input, *graph.output, *graph.value_info):
        own.name = new.get(own.name, own.name)
    for own in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del own.metadata_props[:]  # stack traces, with their paths
    return model


def _without(space: Any, is_hidden: Iterator[bool]) -> Any:
    """The part of a space that the actor sees, or None. A `Tuple` with a gap is a `Dict` of the places that remain."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None if next(is_hidden) else space
    inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    kept = [(str(key), own) for key, part in inner if (own := _without(part, is_hidden)) is not None]
    if isinstance(space, spaces.Tuple) and len(kept) == len(space):
        return spaces.Tuple(own for _, own in kept)
    return spaces.Dict(kept) if kept else None


def _unused(name: str, taken: dict[str, Any]) -> str:
    return _unused(f"policy_{name}", taken) if name in taken else name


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
    level = logging.root.manager.disable
    validates = False
    try:
        torch.distributions.Bernoulli(2.0)
    except ValueError:
        validates = True
    try:
        torch.distributions.Distribution.set_default_validate_args(False)
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
        logging.disable(level)
