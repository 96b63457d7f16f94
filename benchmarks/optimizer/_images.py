"""The image data sets, with noise in their place at the tiny size, so that nothing is downloaded."""

from pathlib import Path

import torch

from benchmarks.common.bench import Bench
from curvrl.tasks.datasets import Dataset, load_dataset


def load_images(bench: Bench, name: str, data_dir: Path | None) -> Dataset:
    if not bench.tiny:
        return load_dataset(name, data_dir)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(24, 1, 28, 28, generator=generator)
    labels = torch.randint(10, (24,), generator=generator)
    return Dataset(images, labels, images, labels)
