"""The matmul of a train step and its gradients, in 16-bit integers, which x86 multiplies faster than float32.

Each run of up to 256 numbers along a sum is rounded to 5,793 even levels, which is about as close as bfloat16 comes.
Operands and results are plain float32 matrices.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tidar_jax.ops import xla
from tidar_jax.ops.cpu.compiler import target
from tidar_jax.ops.cpu.language import (
    FLOATS,
    INTS,
    LANES,
    Span,
    Tensor,
    Value,
    Variable,
    fma,
    loop,
    maximum,
    minimum,
    multiply_pairs,
    prefetch,
    vector,
    where,
)
from tidar_jax.ops.cpu.maths import ROUNDER, across_lanes, clear, even_share, transpose
from tidar_jax.ops.cpu.runtime import Grid, floats, launch, require_shape
from tidar_jax.ops.xla import InStack, Matrix

_SMALLEST = 2**20  # multiplications. A smaller matmul is not worth compiling a kernel for
_COLUMNS = 64  # of the result, in one task
_ROWS = 600  # at most, likewise: a block of the left matrix then stays in the L2 cache
_RUN = 256  # numbers that share a scale, at most: a strip of the right matrix then stays in the L1 cache
_LEVELS = math.isqrt((2**31 - 1) // _RUN)  # on each side of zero, so that no run's sum overflows


def matmul(x: Float[Array, "rows inputs"], weight: Matrix | InStack, dtype: str) -> Float[Array, "rows outputs"]:
    """`xla.matmul`."""
    layer = weight.layer if isinstance(weight, InStack) else weight
    if isinstance(layer, xla.Quantized) or len(x) * layer.size < _SMALLEST:
        return xla.product(xla.matmul(x, layer, dtype))
    place = (weight.stack, weight.index) if isinstance(weight, InStack) else (layer[None], jnp.int32(0))
    return xla.product(_matmul(x, layer, *place))


project = xla.keeping_products(functools.partial(xla.project, matmul=matmul))


@jax.custom_vjp
def _matmul(x: Array, layer: Array, stack: Array, index: Array) -> Array:
    return _product(x, stack, index, turned=(False, True))


def _gradients(saved: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, Array, None, None]:
    x, stack, index = saved
    to_weight = _product(gradient, x[None], jnp.int32(0), turned=(True, False))  # dropped if the weight is frozen
    return _product(gradient, stack, index, turned=(False, False)), to_weight, None, None


_matmul.defvjp(lambda x, layer, *place: (_matmul(x, layer, *place), (x, *place)), _gradients)


def _product(left: Array, rights: Array, index: Array, turned: tuple[bool, bool]) -> Array:
    """`left @ rights[index]`, where either matrix may be `turned`: stored as its transpose."""
    (rows, depth), columns = _swapped(left.shape, turned[0]), _swapped(rights.shape[1:], turned[1])[1]
    require_shape("the left matrix", left, np.float32, *left.shape)
    require_shape("the right matrix", rights, np.float32, len(rights), *_swapped((depth, columns), turned[1]))
    tile_rows, width = (6, LANES) if target().registers < 32 else (12, 2 * LANES)
    height, run, workers = _even_block(rows, _ROWS, tile_rows), _even_block(depth, _RUN, 2 * LANES), target().threads
    blocks = floats(-(-depth // run), -(-rows // height) * height + LANES, run // 2 + LANES)
    scratch = floats(workers, run, 2 * LANES), floats(workers, _COLUMNS // width, height, width)
    arrays = (left, rights, index), (floats(rows, columns), blocks, *scratch)
    return launch(_multiply, *arrays, lingers=False, turned=turned, tile_rows=tile_rows)[0]


def _multiply(
    grid: Grid,
    left: Tensor,
    rights: Tensor,
    index: Tensor,
    out: Tensor,
    blocks: Tensor,
    scratch: Tensor,
    all_sums: Tensor,
    turned: tuple[bool, bool],
    tile_rows: int,
) -> None:
    """Both matrices are copied into pieces, padded with zeros, so one inner loop serves every shape and order.

    A row of a block has a run of the left matrix, as pairs, and then its scale.
    """
    (rows, columns), run, (height, width) = out.shape, scratch.shape[1], all_sums.shape[2:]
    right = rights[minimum(maximum(index.reshape(1)[0], 0), rights.shape[0] - 1)]

    for block, band in grid.stage(blocks.shape[0], blocks.shape[1] // LANES):
        runs = scratch[grid.worker].reshape(-1, run)
        for k in loop(run, step=LANES):
            for each, value in enumerate(_square(left, turned[0], band * LANES, block * run + k)):
                runs[each, Span(k)] = value
        for row in loop(LANES):
            pairs = blocks[block, band * LANES + row].reshape(-1, LANES)
            pairs[run // 2 // LANES, Span(0)] = _round(runs[row].reshape(-1, LANES), pairs, is_one_run=True)

    for band, group in grid.stage(-(-rows // height), -(-columns // _COLUMNS)):
        strips, sums = scratch[grid.worker].reshape(-1, run, LANES), all_sums[grid.worker]
        top, first_column = band * height, group * _COLUMNS
        count = (minimum(columns - first_column, _COLUMNS) + width - 1) // width
        clear(sums)
        for block in loop(blocks.shape[0]):
            for part in loop(count):
                first, column, scales = block * run, first_column + part * width, []
                for strip in range(width // LANES):
                    for k in loop(run, step=LANES):
                        for each, value in enumerate(_square(right, turned[1], first + k, column + strip * LANES)):
                            strips[strip, k + each, Span(0)] = value
                    scales.append(_round(strips[strip], strips[strip]))
                is_last = (part + 1) // count
                following = first + is_last * run, column + width - is_last * count * width
                for row in loop(height, step=tile_rows):
                    _fetch_share(right, turned[1], *following, (run, width), row // tile_rows, height // tile_rows)
                    tile = blocks[block].window(Span(top + row, tile_rows))
                    _add_tile(sums[part].window(Span(row, tile_rows)), tile, strips, scales)
        for row in loop(minimum(rows - top, height)):
            for offset in loop(minimum(columns - first_column, _COLUMNS), step=LANES):
                out[top + row, _inside(first_column + offset, columns)] = sums[
                    offset // width, row, Span(offset % width)
                ]


def _add_tile(out: Tensor, tile: Tensor, strips: Tensor, scales: list[Value]) -> None:
    rows, pairs = tile.shape[0], strips.shape[1] // 2
    sums = [[Variable(vector(0).bits_as(INTS)) for _ in scales] for _ in range(rows)]
    for k in loop(pairs):
        weights = [strips[strip, k, Span(0)] for strip in range(len(scales))]
        for row in range(rows):
            for weight, total in zip(weights, sums[row], strict=True):
                total.value += multiply_pairs(vector(tile[row, k]), weight)
    for row in range(rows):
        for strip, total in enumerate(sums[row]):
            place = row, Span(strip * LANES)
            out[place] = fma(total.value.as_floats(), tile[row, pairs] * scales[strip], out[place])


def _round(vectors: Tensor, pairs: Tensor, is_one_run: bool = False) -> Value:
    """Each lane is a run, unless all are one. Numbers 16 places apart in a run share a word. Returns the scales."""
    largest = Variable(vector(0).bits_as(INTS))  # as integers, among which a NaN is the largest
    for index in loop(vectors.shape[0]):
        largest.value = maximum(largest.value, vectors[index, Span(0)].bits_as(INTS) & (2**31 - 1))
    if is_one_run:
        largest.value = across_lanes(maximum, largest.value)
    scale = maximum(largest.value.bits_as(FLOATS), 1e-30) / _LEVELS
    factor = 1 / scale
    apart = 1 if is_one_run else LANES
    for index in loop(vectors.shape[0] // 2):
        first = index + index // apart * apart
        low, high = (fma(vectors[place, Span(0)], factor, ROUNDER).bits_as(INTS) for place in (first, first + apart))
        pairs[index, Span(0)] = ((low & 0xFFFF) | (high << 16)).bits_as(FLOATS)
    return scale


def _square(source: Tensor, is_turned: bool, row: Value, column: Value) -> list[Value]:
    """16 rows and columns of a matrix, with zeros for what lies outside it."""
    (row, column), (rows, columns) = _swapped((row, column), is_turned), source.shape
    span = _inside(minimum(column, (columns - 1) // LANES * LANES), columns)
    vectors = [source[minimum(row + each, rows - 1), span] for each in range(LANES)]
    vectors = [where((row + each < rows) & (column < columns), x, 0) for each, x in enumerate(vectors)]
    return transpose(vectors) if is_turned else vectors


def _fetch_share(
    source: Tensor, is_turned: bool, row: Value, column: Value, shape: tuple[int, ...], share: Value, shares: int
) -> None:
    """Prefetches one of the `shares` of a block, so that reading it overlaps the arithmetic."""
    (row, column), (rows, columns) = _swapped((row, column), is_turned), _swapped(shape, is_turned)
    across = columns // LANES
    count = -(-rows * across // shares)
    for line in loop((share + 1) * count, share * count):
        prefetch(source[row + line // across].window(Span(column + line % across * LANES)).address)


def _inside(start: Value, total: int) -> Span:
    return Span(start, minimum(total - start, LANES)) if total % LANES else Span(start)


def _swapped(pair: tuple[Any, ...], is_turned: bool) -> tuple[Any, ...]:
    return pair[::-1] if is_turned else pair


def _even_block(total: int, most: int, multiple: int) -> int:
    """`even_share`, rounded up to a `multiple`."""
    return -(-even_share(total, most) // multiple) * multiple
