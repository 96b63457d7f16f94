"""Exports a policy as one ONNX graph, from raw observations to the environment's actions."""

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

from curvrl.agents.acting.env_properties import EnvProperties
from curvrl.agents.acting.in_env import masks_in
from curvrl.agents.acting.space_codec import encode_space
from curvrl.agents.policy.normaliser import keyed
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.predicting import predict
from curvrl.agents.sb3.vec_normalize import as_normaliser
from curvrl.common.files import atomic_write
from curvrl.envs.pool.spaces import DISCRETE_SPACES, leaf, leaves, name_of, nested
from curvrl.envs.worlds.base import MASK_KEY
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import TrainingError, import_extra, require

_N_CHECK_OBSERVATIONS = 64  # observations on which the graph is compared with the policy
_TOLERANCE = 1e-4  # of an action's range
_TRACED_OPSET = 18  # the lowest that torch's exporter writes without a conversion


def export(policy: Policy, env_properties: EnvProperties, path: Path, run: dict[str, Any]) -> None:
    """Export `policy`, which is on the CPU. The file is written only if onnxruntime reproduces the policy's actions."""
    _, onnx, runtime = (import_extra(name, "onnx") for name in ("onnxscript", "onnx", "onnxruntime"))
    wrappers = env_properties.actions or {}
    require(
        "unchecked" not in wrappers,
        f"The wrapper {wrappers.get('unchecked')} has a custom step, and the export needs the environment to check "
        "whether it changes actions. Give the wrapped environment: --env and --wrappers, or TRPO.load(path, env).",
    )
    require(
        "refused" not in wrappers,
        f"The wrapper {wrappers.get('refused')} cannot be exported: it is not a fixed scale, shift and clip of each "
        "action, or a table of discrete actions, that is the same in all environments and needs none of their state.\n"
        "Put such a change in an ActionWrapper that does nothing else, and any other in the environment. "
        "If the wrapper leaves actions alone, set changes_actions = False in its class. "
        "Then export with --env and --wrappers, or with TRPO.load(path, env).",
    )
    graph = _Graph(policy, env_properties).eval()
    observations, inputs = _example_inputs(policy, env_properties)
    with _for_tracing():
        program = torch.onnx.export(
            graph,
            tuple(torch.as_tensor(part[:2]) for part in inputs.values()),
            dynamic_shapes=(tuple({0: torch.export.Dim("batch")} for _ in inputs),),
            dynamo=True,
            opset_version=_TRACED_OPSET,
            verbose=False,
        )
    assert program is not None
    space = wrappers.get("space", policy.action_space)
    outputs = [name_of(path) or "action" for path, _ in leaves(space)]
    if policy.state_size:
        outputs.append("next_state")
    model = _rename_and_strip(
        onnx, program.model_proto, [*inputs, *(f"next_{name}" if name in inputs else name for name in outputs)]
    )
    _lower_versions(onnx, model)
    metadata = {
        "observation_space": encode_space(_visible_space(env_properties.raw_space, iter(policy.interface.is_hidden))),
        "action_space": encode_space(space),
        "run": run,
        "action_repeat": env_properties.action_repeat,
        "robot": env_properties.robot,
        "agents": env_properties.agents,
    }
    for key, value in metadata.items():
        if value is not None:
            model.metadata_props.add(key=key, value=json.dumps(value, default=_json_bounds))

    data = model.SerializeToString()
    onnx_outputs = runtime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(None, inputs)
    for (_, part), actual, expected in zip(
        leaves(space), onnx_outputs, _expected_actions(graph, observations, inputs), strict=False
    ):
        is_float = isinstance(part, spaces.Box) and part.dtype.kind == "f"
        tolerance = _TOLERANCE * np.where(np.isfinite(width := part.high - part.low), width, 1) if is_float else 0
        # Rounding may flip a discrete action whose logits are nearly tied.
        required_share = 1 if is_float else 0.95
        if (
            actual.shape != expected.shape
            or np.mean(np.abs(actual - expected.astype(float)) <= tolerance) < required_share
        ):
            raise TrainingError(f"The ONNX graph does not give the policy's actions, so {path} was not written.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(data)


class _Graph(nn.Module):
    """The traced module. Its inputs are the observation leaves that the actor sees, then any masks and any state."""

    def __init__(self, policy: Policy, env_properties: EnvProperties) -> None:
        super().__init__()
        self.network = policy.network
        self.policy = policy
        self.env_properties = env_properties
        has_outer = env_properties.outer and env_properties.outer["observations"] != {}
        self.outer = as_normaliser(env_properties.outer, policy) if env_properties.outer and has_outer else None

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        policy = self.policy
        parts = self.policy.parts
        remaining_inputs = iter(inputs)
        batch_size = inputs[0].shape[0]
        obs: dict[Any, Tensor] = {}
        mask_parts = []
        for (path, raw), (key, wanted), is_hidden in zip(
            leaves(self.env_properties.raw_space),
            keyed(self.network.observation_space),
            policy.interface.is_hidden,
            strict=True,
        ):
            if is_hidden:  # the actor ignores this leaf, so any valid value does
                part = inputs[0].new_zeros(batch_size, *raw.shape) + int(np.max(getattr(raw, "start", 0)))
            else:
                part = next(remaining_inputs)
            if path[:1] == (MASK_KEY,):
                mask_parts.append(part.reshape(batch_size, -1).float() > 0)
            is_transposed = len(raw.shape) == 3 and raw.shape != wanted.shape and not isinstance(raw, DISCRETE_SPACES)
            if is_transposed or (key is not None and raw.shape != policy.encoder.leaves[len(obs)][1].shape):
                part = part.permute(0, 3, 1, 2)  # an image with its channels last
            if isinstance(raw, DISCRETE_SPACES):
                part = (part.long() - torch.as_tensor(raw.start).long()).clamp_min(0)
            else:
                part = part.float()
            obs[key] = part.reshape(batch_size, *wanted.shape)
        masks = None
        if _reads_observed_mask(policy, self.env_properties):
            masks = torch.cat(mask_parts, 1)
        elif self.env_properties.is_masked:
            masks = next(remaining_inputs)
        with policy.from_hidden_state(next(remaining_inputs, None)) as states:
            distribution = self.network.get_distribution(self.normalised(obs.get(None, obs)))
        if masks is None:
            flat_actions = distribution.mode().reshape(batch_size, -1).float()
        else:
            if parts.counts:  # the layout is that of `ActionParts.masks`
                blocks = [masks, masks.new_ones(batch_size, parts.n_binary)]
            else:
                blocks = [masks[:, 1::2], masks[:, ::2]]
            masks = torch.cat([masks.new_ones(batch_size, parts.n_continuous), *blocks], 1)
            outputs = policy.head.masked(policy.head.outputs(distribution), masks)
            flat_actions = policy.head.choose(outputs, True).float()
        if self.network.squash_output:
            flat_actions = flat_actions.new_tensor(parts.middle) + flat_actions * flat_actions.new_tensor(
                parts.half_range
            )
        actions = [
            _in_space(flat_actions[:, columns].reshape(batch_size, *space.shape), space, counts_from_zero=True)
            for space, columns in parts.places
        ]
        return *self.unwrapped(actions), *states[2:]

    def normalised(self, obs: Any) -> Any:
        """Apply the VecNormalize's statistics, if there are any."""
        if self.outer is None or not self.env_properties.outer:
            return obs
        if isinstance(obs, dict):  # its discrete parts are not one-hot yet, so only the others are normalised
            boxes = {key: part for key, part in obs.items() if part.is_floating_point()}
            blanks = {key: torch.zeros(1, size) for key, size in self.outer.sizes.items()}
            return obs | {key: part for key, part in self.outer(blanks | boxes).items() if key in boxes}
        frames = obs.reshape(obs.shape[0], self.env_properties.outer["frames"], -1)
        # A VecFrameStack fills an episode's start with zeros, which are not normalised.
        is_real = (frames != 0).any(2, keepdim=True) | (frames.shape[1] == 1)
        return (self.outer(obs).view_as(frames) * is_real).view_as(obs)

    def unwrapped(self, actions: list[Tensor]) -> list[Tensor]:
        """Apply the action wrappers, to get the actions of the unwrapped environment."""
        if "steps" not in (wrappers := self.env_properties.actions or {}):
            return actions
        (action,) = actions
        for step in wrappers["steps"]:
            ((kind, values),) = step.items()
            if kind == "table":
                is_first = step is wrappers["steps"][0]
                start = int(getattr(self.policy.action_space, "start", 0)) if is_first else 0
                action = torch.as_tensor(values)[action.long() - start]
            else:
                first, second = (torch.as_tensor(operand, dtype=torch.float32) for operand in values)
                action = action * first + second if kind == "affine" else action.float().clamp(first, second)
        return [_in_space(action.float().reshape(action.shape[0], *wrappers["space"].shape), wrappers["space"])]


def _reads_observed_mask(policy: Policy, env_properties: EnvProperties) -> bool:
    """Whether the masks are among the observation's inputs, and so need no input of their own."""
    hidden_paths = [
        path
        for (path, _), is_hidden in zip(policy.encoder.leaves, policy.interface.is_hidden, strict=True)
        if is_hidden
    ]
    return env_properties.mask_is_observed and not any(path[0] == MASK_KEY for path in hidden_paths)


def _in_space(values: Tensor, space: Any, counts_from_zero: bool = False) -> Tensor:
    """Clip or round `values` for `space`. With `counts_from_zero`, a discrete space's `start` is added."""
    if not isinstance(space, spaces.Box):
        start = np.asarray(getattr(space, "start", 0) if counts_from_zero else 0)
        return (values.round().long() + torch.as_tensor(start).long()).to(
            torch.as_tensor(np.zeros((), space.dtype)).dtype
        )
    rounded_low = space.low.astype(np.float32)
    rounded_high = space.high.astype(np.float32)
    # Where rounding to float32 has moved a bound outwards, take the next float32 inside the space.
    low = np.where(rounded_low < space.low, np.nextafter(rounded_low, rounded_high), rounded_low)
    high = np.where(rounded_high > space.high, np.nextafter(rounded_high, rounded_low), rounded_high)
    values = (values if space.dtype.kind == "f" else values.round()).clamp(torch.as_tensor(low), torch.as_tensor(high))
    return values if space.dtype.kind == "f" else values.to(torch.as_tensor(np.zeros((), space.dtype)).dtype)


def _example_inputs(policy: Policy, env_properties: EnvProperties) -> tuple[Any, dict[str, np.ndarray]]:
    """Return random observations, and the graph's inputs for them, with a state and masks that allow some action."""
    rng = np.random.default_rng(0)
    scores = [rng.random((_N_CHECK_OBSERVATIONS, size)) for size in policy.parts.mask_sizes]
    masks_by_action = [score >= score.max(1, keepdims=True) / 2 for score in scores]
    masks = np.hstack(masks_by_action or [np.zeros((_N_CHECK_OBSERVATIONS, 0), bool)])
    reads_observed_mask = _reads_observed_mask(policy, env_properties)
    parts = []
    inputs = dict[str, np.ndarray]()
    for (path, space), is_hidden in zip(
        leaves(deepcopy(env_properties.raw_space)), policy.interface.is_hidden, strict=True
    ):
        space.seed(0)
        if isinstance(space, spaces.Box) and space.dtype.kind == "f":
            parts.append(
                (3 * rng.standard_normal((_N_CHECK_OBSERVATIONS, *space.shape)))
                .clip(space.low, space.high)
                .astype(np.float32)
            )
        else:
            parts.append(np.stack([space.sample() for _ in range(_N_CHECK_OBSERVATIONS)]))
        if reads_observed_mask and path[:1] == (MASK_KEY,):
            mask_part, masks = np.hsplit(masks, [parts[-1][0].size])
            parts[-1] = mask_part.reshape(parts[-1].shape).astype(parts[-1].dtype)
        if not is_hidden:
            inputs[name_of(path) or "observation"] = parts[-1]
    if env_properties.is_masked and not reads_observed_mask:
        inputs[_unused_name("action_masks", inputs)] = masks
    if policy.state_size:
        inputs[_unused_name("state", inputs)] = rng.uniform(-1, 1, (_N_CHECK_OBSERVATIONS, policy.state_size)).astype(
            np.float32
        )
    return nested(env_properties.raw_space, iter(parts)), inputs


def _expected_actions(graph: _Graph, observations: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Compute the reference actions with `predict`, applying the statistics and wrappers outside any graph."""
    policy = graph.policy
    masks_and_state = list(inputs.values())[graph.policy.interface.is_hidden.count(False) :]
    leaf_pairs = zip(leaves(graph.env_properties.raw_space), policy.encoder.leaves, strict=True)
    parts = [
        leaf(observations, path).transpose(0, 3, 1, 2) if raw.shape != wanted.shape else leaf(observations, path)
        for (path, raw), (_, wanted) in leaf_pairs
    ]
    obs = nested(policy.observation_space, iter(parts))
    if graph.outer is not None:
        obs = graph.normalised(
            {key: torch.as_tensor(part) for key, part in obs.items()} if isinstance(obs, dict) else torch.as_tensor(obs)
        )
        obs = map_arrays(torch.Tensor.numpy, obs)
    if _reads_observed_mask(policy, graph.env_properties):
        masks = masks_in(policy.interface, observations)
    else:
        masks = masks_and_state[0] if graph.env_properties.is_masked else None
    actions = predict(policy, obs, masks_and_state[-1:] if policy.state_size else None, None, True, masks)[0]
    columns = [
        torch.as_tensor(np.array([leaf(action, path) for action in actions])) for path, _ in leaves(policy.action_space)
    ]
    return [column.numpy() for column in graph.unwrapped(columns)]


def _rename_and_strip(onnx: Any, model: Any, names: list[str]) -> Any:
    """Give the inputs and outputs these `names`, which no inner value can share, and strip local paths."""
    model = onnx.compose.add_prefix(model, "curvrl.")
    graph = model.graph
    for output in graph.output:  # one value may be two outputs, or an input too
        graph.node.append(onnx.helper.make_node("Identity", [output.name], [name := f"curvrl.out{len(graph.node)}"]))
        output.name = name
    new_names = {proto.name: name for proto, name in zip([*graph.input, *graph.output], names, strict=True)}
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]
    for proto in (*graph.input, *graph.output, *graph.value_info):
        proto.name = new_names.get(proto.name, proto.name)
    for proto in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del proto.metadata_props[:]  # stack traces, with their paths
    return model


def _lower_versions(onnx: Any, model: Any) -> None:
    """Declare the lowest opset in which no operator of the graph differs, and its IR version, for older runtimes."""
    opset = next(opset for opset in model.opset_import if opset.domain == "")
    operators = {node.op_type for node in _nodes(model.graph) if node.domain == ""}
    opset.version = max(onnx.defs.get_schema(operator, opset.version).since_version for operator in operators)
    model.ir_version = onnx.helper.find_min_ir_version_for([opset])


def _nodes(graph: Any) -> Iterator[Any]:
    """The nodes of a graph, with those inside its branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _visible_space(space: Any, is_hidden: Iterator[bool]) -> Any:
    """Return the part of a space that the actor sees, or None. A `Tuple` with gaps becomes a `Dict` keyed by index."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None if next(is_hidden) else space
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    visible_parts = [
        (str(key), visible) for key, part in children if (visible := _visible_space(part, is_hidden)) is not None
    ]
    if isinstance(space, spaces.Tuple) and len(visible_parts) == len(space):
        return spaces.Tuple(visible for _, visible in visible_parts)
    return spaces.Dict(visible_parts) if visible_parts else None


def _unused_name(name: str, taken: dict[str, Any]) -> str:
    return _unused_name(f"policy_{name}", taken) if name in taken else name


def _json_bounds(value: Any) -> Any:
    """Convert a space's bounds for JSON: infinity becomes None, and a large constant array becomes one number."""
    array: Any = np.asarray(value)
    array = array.flat[0] if array.size > 64 and (array == array.flat[0]).all() else array
    plain = np.array(array, object)
    plain[~np.isfinite(array)] = None
    return plain.tolist()


@contextmanager
def _for_tracing() -> Iterator[None]:
    """Silence the exporter, and turn off the distributions' validation, which reads values that a trace lacks."""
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
