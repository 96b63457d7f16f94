import errno
import re

import pytest
import torch

from curvrl.common.files import atomic_write
from curvrl.common.tables import write_csv


def save_tensor(path):
    with atomic_write(path) as file:
        torch.save(torch.zeros(100_000), file)


@pytest.mark.parametrize(
    "write", [save_tensor, lambda path: write_csv(path, [["cell"]] * 500), lambda path: write_csv(path, [[1]] * 50_000)]
)
def test_a_write_that_fails_names_the_file_and_keeps_the_old_one(tmp_path, write, files_limited_to):
    path = tmp_path / "result"
    path.write_text("old")
    with files_limited_to(2000), pytest.raises(OSError, match=re.escape(str(path))) as raised:
        write(path)
    assert raised.value.errno == errno.EFBIG
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_an_error_about_another_file_names_that_file_and_not_the_target(tmp_path):
    with pytest.raises(FileNotFoundError, match="source"), atomic_write(tmp_path / "target") as file:
        file.write((tmp_path / "source").read_bytes())
