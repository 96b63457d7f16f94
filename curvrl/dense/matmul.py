"""Products of small tensors. On a CPU the compiled kernel takes under half of torch's time at a layer's size."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from curvrl.dense import jit
from curvrl.dense.product import multiply_unpadded


def two_sided_product(left: Tensor | None, matrix: Tensor, right: Tensor | None, out: Tensor) -> None:
    """Write `left @ matrix @ right` to `out`. The outer factors are square, and None stands for the identity.

    All but `left` must be contiguous.
    """
    fits_kernel = jit.IS_ENABLED and matrix.is_cpu and matrix.dtype == torch.float32
    if fits_kernel and left is not None and right is not None:
        _two_sided_product(left.numpy(), matrix.numpy(), right.numpy(), out.numpy())
        return
    if fits_kernel and left is not None:
        _product(left.numpy(), matrix.numpy(), out.numpy())
        return
    product = matrix if left is None else left @ matrix
    out.copy_(product if right is None else product @ right)


@jit.compiled
def _product(left: Any, matrix: Any, out: Any) -> None:
    multiply_unpadded(left, matrix, out)


@jit.compiled
def _two_sided_product(left: Any, matrix: Any, right: Any, out: Any) -> None:
    left_product = np.empty_like(matrix)
    multiply_unpadded(left, matrix, left_product)
    multiply_unpadded(left_product, right, out)
