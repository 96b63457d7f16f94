"""The image data sets, as standardised greyscale tensors."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import torch
from torch import Tensor

from curvrl.errors import UserError, import_extra, require
from curvrl.tasks.downloads import fetch

_Split = tuple[np.ndarray, np.ndarray]
_SOURCES = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "svhn": (
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "md5:e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "md5:eb5a983be6a315427106f1b164d9cef3",
        },
    ),
}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601


class Dataset(NamedTuple):
    """Images of shape (count, 1, height, width) and their integer labels, of shape (count,)."""

    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def load_dataset(name: str, data_dir: Path | None = None) -> Dataset:
    """Load a data set, and standardise both splits by the mean and standard deviation of the training images."""
    if name == "digits":
        splits = _digits()
    else:
        paths = fetch(name, *_SOURCES[name], data_dir)
        if name == "svhn":
            splits = [_read_svhn(path) for path in paths]
        else:
            splits = [_read_idx_pair(*paths[:2]), _read_idx_pair(*paths[2:])]
    (train, train_labels), (test, test_labels) = (
        (torch.tensor(images, dtype=torch.float32)[:, None], torch.tensor(labels).long()) for images, labels in splits
    )
    std, mean = torch.std_mean(train)
    return Dataset(train.sub_(mean).div_(std), train_labels, test.sub_(mean).div_(std), test_labels)


def _digits() -> list[_Split]:
    """Split scikit-learn's digits into training and test sets. Every fifth image is a test image."""
    digits = import_extra("sklearn.datasets", "tasks").load_digits()
    is_test = np.arange(len(digits.target)) % 5 == 0
    return [(digits.images[rows], digits.target[rows]) for rows in (~is_test, is_test)]


def _read_idx_pair(image_path: Path, label_path: Path) -> _Split:
    images = _read_idx(image_path, 3)
    labels = _read_idx(label_path, 1)
    require(
        0 < len(images) == len(labels) and labels.max() < 10,
        f"{label_path} must hold a label from 0 to 9 for each of the {len(images)} images in {image_path.name}.",
    )
    return images, labels


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Read an array of bytes in MNIST's idx format, gzipped or not."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", data)
    except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    values = np.frombuffer(data, np.uint8, offset=4 * (dimensions + 1))
    require(
        magic == 0x800 + dimensions and len(values) == math.prod(shape), f"{path} is not a whole idx file of bytes."
    )
    return values.reshape(shape)


def _read_svhn(path: Path) -> _Split:
    """Read one SVHN file as greyscale images (count, 32, 32) and labels (count,)."""
    try:
        contents = scipy.io.loadmat(path)
        images = contents["X"]
        labels = contents["y"].ravel()
    except (scipy.io.matlab.MatReadError, IndexError, KeyError, OSError, ValueError) as error:
        raise UserError(f"{path} is not a MATLAB file with SVHN's X and y ({error}). Download it again.") from error
    require(images.shape == (32, 32, 3, len(labels)), f"X in {path} must have the shape 32 x 32 x 3 x N.")
    return np.einsum("hwcn,c->nhw", images, _LUMA), labels % 10  # the label 10 is the digit 0
