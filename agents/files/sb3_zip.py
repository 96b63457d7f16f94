"""SB3's own zip, read without running what its pickles name."""

import base64
import io
import json
import pickle
import pkgutil
import zipfile
from types import SimpleNamespace
from typing import Any

import torch

from curvrl.agents.files.archive import Pickled, harmless_classes

_SPACES = {
    "box": "Box",
    "dict": "Dict",
    "discrete": "Discrete",
    "multi_binary": "MultiBinary",
    "multi_discrete": "MultiDiscrete",
}
#: What SB3's counters, spaces and tensors are made of. None of it does more than make a value.
_VALUES = {
    *("collections.OrderedDict", "collections.deque", "numpy.dtype", "numpy.ndarray"),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar", "numpy._core.numeric._frombuffer"),
    *(f"gymnasium.spaces.{module}.{name}" for module, name in _SPACES.items()),
    "torch._utils._rebuild_tensor_v2",
}


def read_sb3_zip(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Its attributes, and under "parameters" its state dictionaries."""
    data = {name: _unpacked(value) for name, value in json.loads(archive.read("data")).items()}
    names = [name for name in archive.namelist() if name.endswith(".pth")]
    return data | {"parameters": {name.removesuffix(".pth"): _tensors(archive.read(name)) for name in names}}


def _tensors(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("It holds more than tensors.") from error


def _unpacked(value: Any) -> Any:
    if not (isinstance(value, dict) and ":serialized:" in value):
        return value
    data = base64.b64decode(value[":serialized:"])
    try:
        return _Careful(io.BytesIO(data)).load()
    except pickle.UnpicklingError as error:
        return Pickled(data, str(error))


def _namespace(name: str) -> type:
    if name != "SimpleNamespace":
        raise pickle.UnpicklingError(name)
    return SimpleNamespace


class _Ignored:
    """In the place of a space's random generator."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _Careful(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy.core.", "numpy._core.")
        if path in _VALUES:
            return pkgutil.resolve_name(path)
        if path in harmless_classes():
            return harmless_classes()[path]
        if module.startswith("numpy.random"):
            return _Ignored
        if path == "cloudpickle.cloudpickle._builtin_type":  # which would give any type, such as that of code
            return _namespace
        if path == "torch.storage._load_from_bytes":
            return _tensors
        raise pickle.UnpicklingError(path)
