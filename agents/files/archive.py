"""The format of checkpoints, models and replay buffers: a zip of arrays and one JSON tree, each with a checksum.

A policy can be read without torch, so torch is imported where it is used.
"""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import cloudpickle
import numpy as np

from curvrl.errors import UserError, require

FORMAT = 4
# A compressed zip may unpack to this multiple of its size, plus this many bytes.
_MAX_UNPACK_RATIO = 20
_UNPACK_ALLOWANCE = 2**24
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    AttributeError,
    AssertionError,
    SyntaxError,
    MemoryError,
)


@dataclass(frozen=True)
class Pickled:
    """A pickle of a user's object, which is only unpickled when a caller that trusts the file asks for it."""

    data: bytes
    kind: str


def pickles_in(node: Any) -> list[Pickled]:
    """Return every `Pickled` in nested dicts, lists and tuples."""
    if isinstance(node, Pickled):
        return [node]
    if isinstance(node, dict):
        node = list(node.values())
    if isinstance(node, list | tuple):
        return [pickled for child in node for pickled in pickles_in(child)]
    return []


@cache
def allowed_classes() -> dict[str, type]:
    """Return the classes that a file may name: activations, optimizers, and SB3's policies, extractors and buffers."""
    import torch
    from stable_baselines3.common import buffers, policies, torch_layers
    from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
    from torch.nn.modules import activation

    classes = [getattr(activation, name) for name in activation.__all__ if name != "MultiheadAttention"]
    classes += [cls for cls in vars(torch.optim).values() if isinstance(cls, type)]
    classes += [policies.ActorCriticPolicy, policies.ActorCriticCnnPolicy, policies.MultiInputActorCriticPolicy]
    classes += [
        torch_layers.FlattenExtractor,
        torch_layers.NatureCNN,
        torch_layers.CombinedExtractor,
        torch.nn.Identity,
    ]
    return {
        f"{cls.__module__}.{cls.__name__}": cls
        for cls in (*classes, RMSpropTFLike, buffers.RolloutBuffer, buffers.DictRolloutBuffer)
    }


def write_archive(file: IO[bytes], version: int, contents: Mapping[str, Any], may_pickle: bool = False) -> None:
    arrays: dict[str, Any] = {}
    tree = json.dumps({"format": version, "state": _encode(contents, arrays, may_pickle)})
    np.savez(file, allow_pickle=False, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)


@contextmanager
def report_as_damaged(name: object, kind: str = "a curvrl checkpoint") -> Iterator[None]:
    """Turn an error raised in this context into a UserError that says that the file `name` is damaged."""
    try:
        yield
    except UserError:
        raise
    except _DAMAGE_ERRORS as error:
        raise UserError(f"{name} is damaged, or is not {kind}.") from error


def checked_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Open a zip, and refuse one that would unpack to far more than its size."""
    archive = zipfile.ZipFile(file)
    size = file.seek(0, io.SEEK_END)
    if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACK_RATIO * size + _UNPACK_ALLOWANCE:
        raise ValueError("It unpacks to far more than its size.")
    return archive


def read_archive(archive: zipfile.ZipFile, in_torch: bool = True) -> tuple[int, Any]:
    """Return an archive's format version and its contents. Unless `in_torch`, tensors are arrays and classes names."""
    if in_torch:
        import torch

    @cache
    def array(name: str) -> np.ndarray:
        data = io.BytesIO(archive.read(f"{name}.npy"))
        read_header = (
            np.lib.format.read_array_header_1_0
            if np.lib.format.read_magic(data) == (1, 0)
            else np.lib.format.read_array_header_2_0
        )
        # np.load would allocate whatever size the header claims, before it finds that the data is missing.
        shape, is_fortran, dtype = read_header(data)
        return np.frombuffer(data.getbuffer(), dtype, math.prod(shape), data.tell()).reshape(
            shape, order="F" if is_fortran else "C"
        )

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "dict":
            return {decode(key): decode(item) for key, item in content}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(decode, content))
        if kind == "class":
            return allowed_classes()[content] if in_torch else content
        if kind == "pickle":
            return Pickled(array(content[0]).tobytes(), str(content[1]))
        return torch.from_numpy(array(content)) if kind == "tensor" and in_torch else array(content)

    tree = json.loads(array("tree").tobytes())
    return int(tree["format"]), decode(tree["state"])


def _encode(value: Any, arrays: dict[str, Any], may_pickle: bool) -> Any:
    """Encode `value` for JSON, moving its arrays into `arrays`. All but plain values become `{kind: content}`."""
    import torch

    name = str(len(arrays))
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        arrays[name] = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        return {"tensor" if isinstance(value, torch.Tensor) else "array": name}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(item, arrays, may_pickle) for item in pair] for pair in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, arrays, may_pickle) for item in value]}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type) and value in allowed_classes().values():
        return {"class": f"{value.__module__}.{value.__name__}"}
    kind = getattr(value, "__name__", type(value).__name__)
    require(may_pickle, f"A checkpoint cannot hold a {kind}: state_dict() must give tensors and plain values.")
    arrays[name] = np.frombuffer(cloudpickle.dumps(value), np.uint8)
    return {"pickle": [name, kind]}
