"""The NumPy copy of the actor that a file holds beside the agent's state, so that acting needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim

from curvrl.agents.acting.env_properties import EnvProperties
from curvrl.agents.acting.in_env import predict_in_env
from curvrl.agents.acting.interface import Interface
from curvrl.agents.acting.predicting import Prediction, Query, run_actor
from curvrl.agents.acting.space_codec import decode_space
from curvrl.agents.files.archive import FORMAT, checked_zip, pickles_in, read_archive, report_as_damaged
from curvrl.agents.files.locating import may_pickle
from curvrl.envs.pool.actor import ACTIVATIONS, Actor
from curvrl.envs.pool.spaces import name_of, nested
from curvrl.errors import UserError

_ACTIVATION_NAMES = {function: name for name, (function, _) in ACTIVATIONS.items()}


@dataclass(frozen=True)
class NumpyPolicy:
    interface: Interface
    env_properties: EnvProperties
    actor: Actor

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """SB3's `predict`, for one raw observation, a batch of them, or a dict of them by agent."""
        query = Query(observation, state, episode_start, deterministic, action_masks)
        return predict_in_env(self.interface, self.env_properties, self._run, query)

    def __reduce__(self) -> tuple[Any, ...]:
        """Some activations are lambdas, which pickle cannot name."""
        return _policy_from, (self.interface, self.env_properties, encode_actor(self.actor, self.interface))

    def _run(self, query: Query) -> Prediction:
        if prediction := run_actor(self.interface, self.actor, query, np.random):
            return prediction
        shapes = [f"{name_of(path)} {space.shape}".strip() for path, space in self.interface.encoder.leaves]
        raise UserError(f"Unexpected observation shape. Give one observation, or a batch, of {', '.join(shapes)}.")


def encode_actor(actor: Actor, interface: Interface) -> dict[str, Any]:
    """The actor as plain values and arrays."""
    return {
        "statistics": [np.asarray(part) for part in actor.statistics],
        "layers": [(_ACTIVATION_NAMES[first] if callable(first) else first, second) for first, second in actor.layers],
        "log_std": actor.log_std,
        "cell": list(actor.cell),
        "critic_only": interface.critic_only,
        "state_size": interface.state_size,
    }


def read_numpy_policy(path: Path) -> NumpyPolicy | None:
    """None if the file has no such copy, or if anything in it calls for the full reader's checks."""
    with path.open("rb") as file, report_as_damaged(path):
        archive = checked_zip(file)
        if "tree.npy" not in archive.namelist():
            return None
        version, document = read_archive(archive, in_torch=False)
        if version != FORMAT or not document.get("actor"):
            return None
        model = document.get("model") or {}
        if pickles_in([model.get("policy_class"), model.get("policy_kwargs")] if may_pickle(path) else document):
            return None
        policy = _decode_policy(document)
        _try_out(policy)
    return policy


def _decode_policy(document: dict[str, Any]) -> NumpyPolicy:
    saved = document["actor"]
    arrays = [array for layer in (*saved["cell"], *saved["layers"]) if not isinstance(layer[0], str) for array in layer]
    if not all(np.isfinite(array).all() for array in arrays):
        raise ValueError("Its weights are not finite.")
    observation_space, action_space = map(decode_space, document["agent"]["spaces"])
    if max(flatdim(observation_space), flatdim(action_space), saved["state_size"]) > sum(map(np.size, arrays)):
        raise ValueError("Its spaces do not fit its weights.")
    interface = Interface(observation_space, action_space, saved["critic_only"], saved["state_size"])
    return _policy_from(interface, EnvProperties(observation_space, **document["agent"]["surroundings"]), saved)


def _policy_from(interface: Interface, env_properties: EnvProperties, saved: dict[str, Any]) -> NumpyPolicy:
    """`saved` is from `encode_actor`."""
    layers = [(ACTIVATIONS[first][0] if isinstance(first, str) else first, second) for first, second in saved["layers"]]
    actor = Actor(
        interface.encoder,
        saved["statistics"],
        layers,
        interface.parts,
        saved["log_std"],
        saved["cell"],
        multiplies_by_row=False,
    )
    return NumpyPolicy(interface, env_properties, actor)


def _try_out(policy: NumpyPolicy) -> None:
    """Act once, which fails if the arrays' shapes do not fit together."""
    interface = policy.interface
    zeros = (np.full(space.shape, getattr(space, "start", 0), space.dtype) for _, space in interface.encoder.leaves)
    observation = nested(interface.observation_space, zeros)
    run_actor(interface, policy.actor, Query(observation, deterministic=True), np.random)
