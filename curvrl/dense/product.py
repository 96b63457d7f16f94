"""The matrix product, as a tile of sums that stays in the processor's vector registers.

A BLAS is no faster at these sizes, and inside a compiled loop only SciPy's can be called, which is a third slower.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from curvrl.dense.jit import cached_jit, compiled

#: The rows of every matrix but the left factor are padded to a multiple of this many numbers.
LANES = 16
_DEPTH = 64  # rows of the right factor at a time, so that they stay in the L1 cache
_ROWS = 6  # of one tile
_MAX_VECTORS = 4 if binding.get_host_cpu_features().get("avx512f") else 1  # as many as the registers hold
_FEW_VECTORS = min(_MAX_VECTORS, 2)


def _tile(vectors: int) -> Any:
    """Build an intrinsic that writes `start + a @ b` to one tile of `out`.

    The tile has `_ROWS` rows and `vectors * LANES` columns, and starts at `row` and `column`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        argument_types = signature.args
        a, b, start, out = (
            context.make_array(argument_types[slot])(context, builder, arguments[slot]) for slot in range(4)
        )
        row, column = arguments[4:]
        index = row.type
        number = ir.FloatType()
        lane = ir.IntType(32)
        vector = ir.VectorType(number, LANES)
        multiply_add_type = ir.FunctionType(vector, [vector] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, multiply_add_type, f"llvm.fmuladd.v{LANES}f32")

        def address(matrix: Any, *indices: Any, kind: Any = vector) -> Any:
            strides = cgutils.unpack_tuple(builder, matrix.strides)
            offset = builder.add(*map(builder.mul, indices, strides))
            return cgutils.pointer_add(builder, matrix.data, offset, kind.as_pointer())

        def clamped_row(matrix: Any, row_index: Any) -> Any:
            """Clamp an index to the matrix's last row. This handles a partial tile, and broadcasts a bias row."""
            last = builder.sub(builder.extract_value(matrix.shape, 0), index(1))
            return builder.select(builder.icmp_signed("<", row_index, last), row_index, last)

        rows = [clamped_row(out, builder.add(row, index(offset))) for offset in range(_ROWS)]
        columns = [builder.add(column, index(offset * LANES)) for offset in range(vectors)]
        initial_values = [
            [builder.load(address(start, clamped_row(start, i), j), align=4) for j in columns] for i in rows
        ]
        sums = [[cgutils.alloca_once_value(builder, value) for value in row_values] for row_values in initial_values]
        with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as loop:
            rights = [builder.load(address(b, loop.index, j), align=4) for j in columns]
            for i, row_sums in zip(rows, sums, strict=True):
                left = builder.insert_element(
                    vector(None), builder.load(address(a, i, loop.index, kind=number)), lane(0)
                )
                left = builder.shuffle_vector(left, vector(None), ir.VectorType(lane, LANES)(None))
                for right, total in zip(rights, row_sums, strict=True):
                    builder.store(builder.call(multiply_add, [left, right, builder.load(total)]), total)
        for i, row_sums in zip(rows, sums, strict=True):
            for j, total in zip(columns, row_sums, strict=True):
                builder.store(builder.load(total), address(out, i, j), align=4)

    @intrinsic
    def tile(_context: Any, a: Any, b: Any, start: Any, out: Any, row: Any, column: Any) -> Any:
        return numba.void(a, b, start, out, numba.intp, numba.intp), generate

    return tile


_wide_tile = _tile(_MAX_VECTORS)
_medium_tile = _tile(_FEW_VECTORS)
_narrow_tile = _tile(1)
_MATRIX = numba.float32[:, :]


@cached_jit(numba.void(_MATRIX, _MATRIX, _MATRIX, _MATRIX))
def multiply(a: Any, b: Any, start: Any, out: Any) -> None:
    """`out = start + a @ b`. `start` may be `out`, or one row. Only `a` may have non-contiguous rows."""
    column = 0
    while column < out.shape[1]:
        remaining = (out.shape[1] - column) // LANES
        vectors = _MAX_VECTORS if remaining >= _MAX_VECTORS else _FEW_VECTORS if remaining >= _FEW_VECTORS else 1
        depth = _DEPTH * _MAX_VECTORS // vectors
        for first in range(0, a.shape[1], depth):
            a_block = a[:, first : first + depth]
            b_block = b[first : first + depth]
            partial_sums = out if first else start
            for row in range(0, len(out), _ROWS):
                if vectors == _MAX_VECTORS:
                    _wide_tile(a_block, b_block, partial_sums, out, row, column)
                elif vectors == _FEW_VECTORS:
                    _medium_tile(a_block, b_block, partial_sums, out, row, column)
                else:
                    _narrow_tile(a_block, b_block, partial_sums, out, row, column)
        column += vectors * LANES


@compiled
def multiply_unpadded(a: Any, b: Any, out: Any) -> None:
    """`out = a @ b`, for any number of columns. Those past the last whole vector go through a padded copy."""
    aligned_width = out.shape[1] // LANES * LANES
    zeros = np.zeros((1, aligned_width + LANES), np.float32)
    multiply(a, b[:, :aligned_width], zeros, out[:, :aligned_width])
    if aligned_width == out.shape[1]:
        return
    padded_b = np.zeros((len(b), LANES), np.float32)
    padded_out = np.empty((len(out), LANES), np.float32)
    for column in range(aligned_width, out.shape[1]):
        for row in range(len(b)):
            padded_b[row, column - aligned_width] = b[row, column]
    multiply(a, padded_b, zeros, padded_out)
    for column in range(aligned_width, out.shape[1]):
        for row in range(len(out)):
            out[row, column] = padded_out[row, column - aligned_width]
