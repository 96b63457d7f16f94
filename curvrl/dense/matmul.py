"""Products of small tensors. With AVX-512 the compiled kernel takes under half of torch's time at a layer's size."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvrl.dense import jit, threads
from curvrl.dense.product import multiply_unpadded


class TwoSidedProduct(NamedTuple):
    """`out = left @ matrix @ right`. The outer factors are square, and None stands for the identity.

    All but `left` must be contiguous.
    """

    left: Tensor | None
    matrix: Tensor
    right: Tensor | None
    out: Tensor


def write_products(products: Sequence[TwoSidedProduct]) -> None:
    """Compute independent products. If those that fit the kernels are large, they are divided between two threads."""
    kernel_calls = []
    for left, matrix, right, out in products:
        height, width = matrix.shape
        if left is None or not (jit.IS_ENABLED and matrix.is_cpu and matrix.dtype == torch.float32):
            product = matrix if left is None else left @ matrix
            out.copy_(product if right is None else product @ right)
        elif right is None:
            call = partial(_product, left.numpy(), matrix.numpy(), out.numpy())
            kernel_calls.append((height * width * height, call))
        else:
            call = partial(_two_sided_product, left.numpy(), matrix.numpy(), right.numpy(), out.numpy())
            kernel_calls.append((height * width * (height + width), call))
    threads.run_balanced(kernel_calls)


@jit.compiled
def _product(left: Any, matrix: Any, out: Any) -> None:
    multiply_unpadded(left, matrix, out)


@jit.compiled
def _two_sided_product(left: Any, matrix: Any, right: Any, out: Any) -> None:
    left_product = np.empty_like(matrix)
    multiply_unpadded(left, matrix, left_product)
    multiply_unpadded(left_product, right, out)
