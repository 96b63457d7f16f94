"""Reads SB3's zips and pickled data without running the code that their pickles name."""

import base64
import io
import json
import pickle
import pkgutil
import zipfile
from types import SimpleNamespace
from typing import IO, Any

import torch
from stable_baselines3.common.buffers import ReplayBuffer

from curvrl.agents.files.archive import Pickled, allowed_classes
from curvrl.errors import require

_SPACES = {
    "box": "Box",
    "dict": "Dict",
    "discrete": "Discrete",
    "multi_binary": "MultiBinary",
    "multi_discrete": "MultiDiscrete",
}
#: The constructors of SB3's counters, spaces and tensors. Each only builds a value, so a pickle may call it.
_SAFE_CONSTRUCTORS = {
    *("collections.OrderedDict", "collections.deque", "numpy.dtype", "numpy.ndarray"),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar", "numpy._core.numeric._frombuffer"),
    *(f"gymnasium.spaces.{module}.{name}" for module, name in _SPACES.items()),
    "torch._utils._rebuild_tensor_v2",
}
_REPLAY_BUFFERS = {
    *(f"stable_baselines3.common.buffers.{kind}ReplayBuffer" for kind in ("", "Dict", "NStep")),
    "stable_baselines3.her.her_replay_buffer.HerReplayBuffer",
}


class UnsafePickle(pickle.UnpicklingError):
    """A pickle names a class or function that is not known to be safe. The message is that name."""


def read_sb3_zip(archive: zipfile.ZipFile, for_weights: bool = False) -> dict[str, Any]:
    """As `read_sb3_contents`, for a model that is to become one of ours. Refuses a policy that curvrl cannot hold.

    With `for_weights`, MaskablePPO's policy is accepted, since its layers are those of PPO's.
    """
    data = read_sb3_contents(archive)
    if for_weights and _is_maskable(data):
        return data
    policy_name = "MlpLstmPolicy" if _has_lstm(data) else "MlpPolicy"
    require(
        not has_foreign_policy(data),
        f"This is {_foreign_kind(data)}, which curvrl can imitate, but not load or export. Clone it with "
        f'TRPO("{policy_name}", env).imitate(path), and use the clone.',
    )
    return data


def has_foreign_policy(data: dict[str, Any]) -> bool:
    """Whether the saved policy is other than SB3's `ActorCriticPolicy`, on which ours are built."""
    return _foreign_kind(data) is not None


def read_sb3_contents(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Return the saved attributes, with the state dicts under "parameters"."""
    data = {name: _deserialised(value) for name, value in json.loads(archive.read("data")).items()}
    names = [name for name in archive.namelist() if name.endswith(".pth")]
    return data | {"parameters": {name.removesuffix(".pth"): _load_tensors(archive.read(name)) for name in names}}


def read_pickled_data(file: IO[bytes]) -> Any:
    """Read a pickle of arrays, spaces and plain values, or a replay buffer of SB3's, which becomes a `ReplayBuffer`.

    Raises `UnsafePickle` if it names anything else.
    """
    return _DataUnpickler(file).load()


def _foreign_kind(data: dict[str, Any]) -> str | None:
    if "gae_lambda" not in data:
        return "no on-policy model, but one like SAC's or DQN's"
    if _has_lstm(data):
        return "a model of RecurrentPPO's"
    if _is_maskable(data):
        return "a model of MaskablePPO's"
    return None


def _is_maskable(data: dict[str, Any]) -> bool:
    policy_class = data.get("policy_class")
    return isinstance(policy_class, Pickled) and policy_class.kind.startswith("sb3_contrib.common.maskable.")


def _has_lstm(data: dict[str, Any]) -> bool:
    return "lstm_actor.weight_ih_l0" in data["parameters"].get("policy", ())


def _load_tensors(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("It holds more than tensors.") from error


def _deserialised(value: Any) -> Any:
    """Decode one saved attribute. A pickle that names anything unsafe is returned as a `Pickled`."""
    if not (isinstance(value, dict) and ":serialized:" in value):
        return value
    data = base64.b64decode(value[":serialized:"])
    try:
        return _RestrictedUnpickler(io.BytesIO(data)).load()
    except pickle.UnpicklingError as error:
        return Pickled(data, str(error))


def _namespace_type(name: str) -> type:
    if name != "SimpleNamespace":
        raise pickle.UnpicklingError(name)
    return SimpleNamespace


class _Ignored:
    """A stand-in for an object that nothing reads, such as a space's random generator."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that only finds the classes and functions known to be safe."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy.core.", "numpy._core.")
        if path in _SAFE_CONSTRUCTORS:
            return pkgutil.resolve_name(path)
        if path in allowed_classes():
            return allowed_classes()[path]
        if module.startswith("numpy.random"):
            return _Ignored
        if path == "cloudpickle.cloudpickle._builtin_type":  # the real one returns any type, even that of code
            return _namespace_type
        if path == "torch.storage._load_from_bytes":
            return _load_tensors
        raise UnsafePickle(path)


class _DataUnpickler(_RestrictedUnpickler):
    """Finds SB3's replay buffers, in place of the classes that a model is made of."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _REPLAY_BUFFERS:  # they all keep their transitions under the same attributes
            return ReplayBuffer
        if path in ("torch.device", "stable_baselines3.her.goal_selection_strategy.GoalSelectionStrategy"):
            return _Ignored
        if path in allowed_classes():
            raise UnsafePickle(path)
        return super().find_class(module, name)
