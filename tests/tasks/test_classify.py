import functools
import gzip
import hashlib
import http.server
import json
import struct
import threading

import numpy as np
import pytest
import scipy.io
import torch

from curvrl.errors import UserError
from curvrl.tasks.datasets import load_dataset
from curvrl.tasks.downloads import fetch


def write_idx(path, array):
    data = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


@pytest.mark.parametrize(
    "optimizer",
    ["adacurv-amsgrad --epochs 5", "kfac --epochs 3", "adam --lr 0.01", "sgd-shp --batch-size 10 --epochs 7"],
)
def test_digits_are_learned(curvrl, tmp_path, optimizer):
    result = json.loads(
        curvrl(f"task classify --dataset digits --batch-size 50 --json --out out --optimizer {optimizer}")
    )
    assert result.keys() == {"test_accuracy", "train_seconds"} and 0.9 < result["test_accuracy"] <= 1
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".csv", ".png", ".curvrl"}


def test_the_convolutional_network_learns_from_packed_and_unpacked_files(curvrl, tmp_path):
    labels = np.arange(100) % 10
    images = np.random.default_rng(0).integers(0, 60, (100, 28, 28))
    images[np.arange(100), 2 * labels + 4] = 255
    for name, suffix in (("train", ".gz"), ("t10k", "")):
        write_idx(tmp_path / f"{name}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte{suffix}", labels)
    command = "task classify --dataset fashion-mnist --data-dir . --batch-size 50 --epochs 5 --lr 0.03 --json"
    assert json.loads(curvrl(command))["test_accuracy"] > 0.9

    truncated = tmp_path / "t10k-images-idx3-ubyte"
    truncated.write_bytes(truncated.read_bytes()[:-1])
    assert f"{truncated.name} is not a whole idx file" in curvrl(command, status=2)


def test_svhn_is_converted_to_greyscale_and_label_ten_to_zero(tmp_path):
    images = np.zeros((32, 32, 3, 3), np.uint8)
    for channel in range(3):
        images[2, 5, channel, channel] = 200
    for name in ("train", "test"):
        scipy.io.savemat(tmp_path / f"{name}_32x32.mat", {"X": images, "y": np.array([[10], [1], [9]])})
    data = load_dataset("svhn", tmp_path)
    assert data.train_images.shape == (3, 1, 32, 32) and data.test_labels.tolist() == [0, 1, 9]
    brightness = data.test_images[:, 0, 2, 5] - data.test_images[:, 0, 0, 0]
    torch.testing.assert_close(brightness / brightness.sum(), torch.tensor([0.299, 0.587, 0.114]))

    (tmp_path / "test_32x32.mat").write_text("<html>Not found</html>")
    with pytest.raises(UserError, match=r"test_32x32\.mat is not a MATLAB file"):
        load_dataset("svhn", tmp_path)


def test_a_download_is_verified_and_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.bin").write_bytes(b"data")
    checksums = {"a.bin": hashlib.sha256(b"data").hexdigest()}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        with pytest.raises(UserError, match="checksum is wrong"):
            fetch("toy", address, {"a.bin": "0" * 64}, None)
        (path,) = fetch("toy", address, checksums, None)
        (tmp_path / "a.bin").unlink()
        assert fetch("toy", address, checksums, None) == [path] and path.read_bytes() == b"data"
        with pytest.raises(UserError, match=r"Put a\.bin from .* into .*cache/other"):
            fetch("other", address, checksums, None)
        server.shutdown()


def test_real_mnist_has_its_known_labels(real_data):
    data = load_dataset("mnist", real_data / "mnist")
    assert data.train_images.shape == (60_000, 1, 28, 28) and data.test_labels[:5].tolist() == [7, 2, 1, 0, 4]
