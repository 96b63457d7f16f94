"""Find data files in the user's folder, or download them into a cache."""

from collections.abc import Mapping
from pathlib import Path

from curvrl.errors import UserError, import_extra, require


def fetch(name: str, address: str, checksums: Mapping[str, str], data_dir: Path | None) -> list[Path]:
    """Return the paths of the files that `checksums` names, in `data_dir` if given, or else downloaded and cached.

    Only downloads are verified against the checksums, since users keep these files recompressed or unpacked.
    """
    if data_dir is not None:
        paths = [_prefer_unpacked(data_dir / file) for file in checksums]
        missing = [path.name for path in paths if not path.is_file()]
        require(not missing, f"{data_dir} lacks {', '.join(missing)}. Put them there from {address}")
        return paths
    pooch = import_extra("pooch", "tasks")
    cache = pooch.create(pooch.os_cache("curvrl") / name, address, registry=dict(checksums))
    try:
        return [Path(cache.fetch(file, progressbar=True)) for file in checksums]
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise UserError(
            f"Cannot download {name} ({cause}). Put {', '.join(checksums)} from {address} "
            f"into {cache.abspath}, or into a folder that you name with --data-dir."
        ) from error


def _prefer_unpacked(path: Path) -> Path:
    """Return the path without its .gz suffix if that file exists, and otherwise `path`."""
    return path.with_suffix("") if path.suffix == ".gz" and path.with_suffix("").is_file() else path
