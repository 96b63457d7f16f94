"""Animations for the docs."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image


def save_gif(path: Path, frames: Sequence[Image.Image], palette: Image.Image, milliseconds: int) -> None:
    """All frames share one palette and are not dithered, which keeps the file small."""
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
