"""Reads SB3's zip format without running the code that its pickles name."""

import base64
import io
import json
import pickle
import pkgutil
import zipfile
from types import SimpleNamespace
from typing import Any

import torch

from curvrl.agents.files.archive import Pickled, allowed_classes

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


def read_sb3_zip(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Return the saved attributes, with the state dicts under "parameters"."""
    data = {name: _deserialised(value) for name, value in json.loads(archive.read("data")).items()}
    names = [name for name in archive.namelist() if name.endswith(".pth")]
    return data | {"parameters": {name.removesuffix(".pth"): _load_tensors(archive.read(name)) for name in names}}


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
    """A stand-in for a space's random generator, whose state is discarded."""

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
        raise pickle.UnpicklingError(path)
