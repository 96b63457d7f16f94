"""Opens files and folders of logged steps, without running any code that they hold."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.agents.files.archive import FORMAT, checked_zip, read_archive, report_as_damaged
from curvrl.agents.files.sb3_zip import UnsafePickle, read_pickled_data
from curvrl.agents.imitation.checks import PICKLED
from curvrl.agents.imitation.formats import from_saved_buffer
from curvrl.agents.imitation.names import DATA_SUFFIXES, HDF5_SUFFIXES, PICKLE_SUFFIXES
from curvrl.envs.pool.spaces import ActionParts
from curvrl.errors import UserError, import_extra, require

_UNREAD_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".npy", ".mat")


def open_data(path: Path, parts: ActionParts) -> Any:
    """Return the logged data at `path`, in a form that `logs_of` takes. None if it is not data, but may be a model."""
    if path.is_dir():
        return _open_folder(path)
    suffix = path.suffix.lower()
    require(
        suffix not in _UNREAD_SUFFIXES,
        f"curvrl does not read {suffix} files. Save the steps with np.savez(path, observations=..., actions=...), "
        "and pass that .npz.",
    )
    if suffix not in DATA_SUFFIXES:
        return None
    if suffix in HDF5_SUFFIXES:
        is_minaris = path.name == "main_data.hdf5"
        return (_open_folder(path.parent) if is_minaris else None) or _read_hdf5(path)
    # curvrl and the imitation package write an .npz under any name that they are given.
    if suffix in PICKLE_SUFFIXES and not _starts_as_zip(path):
        return _read_pickle(path)
    return _read_npz(path, parts)


def _starts_as_zip(path: Path) -> bool:
    """`zipfile.is_zipfile` searches a file's end, where a pickle's arrays may look like a zip by chance."""
    with report_as_damaged(path, "a readable file"), path.open("rb") as file:
        return file.read(2) == b"PK"


def _read_pickle(path: Path) -> Any:
    with report_as_damaged(path, "a pickle of logged steps"), path.open("rb") as file:
        try:
            data = read_pickled_data(file)
        except UnsafePickle as error:
            raise UserError(
                f"{path} holds more than data: it names {str(error)!r:.100}, and so could run any code. "
                "If you trust it, open it with pickle.load in Python and pass the result."
            ) from None
        except pickle.UnpicklingError as error:
            raise ValueError("It is not a pickle.") from error
    require(data is not None, f"{path} holds no data.")
    return data


def npz_arrays(arrays: np.lib.npyio.NpzFile) -> dict[str, Any]:
    """The arrays of an open `.npz`. Unless it was opened with `allow_pickle`, `PICKLED` stands for one of objects."""
    return {name: _array_unless_pickled(arrays, name) for name in arrays}


def _open_folder(path: Path) -> Any:
    require(
        not (path / "dataset_info.json").is_file(),
        f"{path} is a Hugging Face data set. If the imitation package saved it, "
        "pass imitation.data.serialize.load(path) in Python.",
    )
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            minari = import_extra("minari", "minari")
            with report_as_damaged(path, "a Minari data set"):
                return minari.MinariDataset(folder)
    return None


def _read_npz(path: Path, parts: ActionParts) -> dict[str, Any]:
    with report_as_damaged(path, "an .npz of logged steps"), path.open("rb") as file:
        try:
            archive = checked_zip(file)
        except ValueError:
            raise UserError(
                f"{path} unpacks to far more than its size. If you trust it, pass dict(np.load(path)) in Python."
            ) from None
        if "tree.npy" in archive.namelist():
            version, contents = read_archive(archive)
            require(
                version <= FORMAT, f"{path} is in format {version}, from a newer curvrl. Upgrade curvrl to read it."
            )
            return from_saved_buffer(contents["columns"], parts)
        with np.lib.npyio.NpzFile(file) as arrays:
            return npz_arrays(arrays)


def _array_unless_pickled(arrays: Any, name: str) -> Any:
    try:
        return arrays[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return PICKLED


def _read_hdf5(path: Path) -> dict[str, Any]:
    h5py = import_extra("h5py", "minari")
    arrays = {}

    def read(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = item[()]

    with report_as_damaged(path, "an HDF5 file"), h5py.File(path, "r") as file:
        file.visititems(read)
    return arrays
