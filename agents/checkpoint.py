"""The checkpoint file: a zip of arrays and one JSON tree, which is read without running pickle."""

import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from curvrl.common.files import atomic_write
from curvrl.errors import UserError, require

FORMAT_VERSION = 2
LATEST = "latest.ckpt"


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    tree = json.dumps({"format": FORMAT_VERSION, "state": _encode(state, arrays)})
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)


def is_saved_model(path: Path) -> bool:
    """Whether `path` means a zip of SB3's, to which SB3 adds the suffix itself."""
    if path.is_dir():
        return not (path / LATEST).exists() and Path(f"{path}.zip").exists()
    if not zipfile.is_zipfile(path):
        return path.suffix != ".ckpt"
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "policy.pth" in archive.namelist()
    return False


def read_checkpoint(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"There is no checkpoint {path}.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            require("policy.pth" not in arrays, f"{path} is from model.save, not a run. Open it with TRPO.load.")
            tree = json.loads(arrays["tree"].tobytes())
            if tree["format"] <= FORMAT_VERSION:
                return _decode(tree["state"], arrays)
    except UserError:
        raise
    except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, OSError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged, or is not a curvrl checkpoint.") from error
    raise UserError(f"{path} is in format {tree['format']}, from a newer curvrl. Upgrade curvrl to read it.")


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Plain values stay; anything else becomes `{kind: content}`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        name, is_tensor = str(len(arrays)), isinstance(value, torch.Tensor)
        arrays[name] = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        return {"tensor" if is_tensor else "array": name}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, arrays) for item in value]}
    if isinstance(value, np.generic):
        return value.item()
    require(
        value is None or isinstance(value, str | int | float),
        f"A checkpoint cannot hold a {type(value).__name__}: state_dict() must give tensors and plain values.",
    )
    return value


def _decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "dict":
        return {_decode(key, arrays): _decode(item, arrays) for key, item in content}
    if kind in ("list", "tuple"):
        items = [_decode(item, arrays) for item in content]
        return items if kind == "list" else tuple(items)
    return torch.from_numpy(arrays[content]) if kind == "tensor" else arrays[content]
