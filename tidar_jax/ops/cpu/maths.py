"""What the kernels share: the inner loop of a matmul, sums over lanes, and exp."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tidar_jax.ops.cpu.compiler import target
from tidar_jax.ops.cpu.language import (
    CACHE_LINE,
    FLOAT,
    FLOATS,
    INTS,
    LANES,
    Index,
    Span,
    Tensor,
    Value,
    Variable,
    call,
    fma,
    loop,
    prefetch,
    spans,
    vector,
    where,
)

ROUNDER = 1.5 * 2**23  # adding this rounds a float32 to a whole number, which its last bits then hold
_LN_2 = 0.693359375, -2.12194440e-4  # the first part has few bits, so that its multiples are exact


def tiling(rows: int, columns: int) -> tuple[int, int]:
    """How many of these rows, and of these columns of a vector each, have their sums in registers at once."""
    registers = target().registers
    rows = even_share(rows, min(12, registers - 2))
    return rows, even_share(columns, (registers - 1) // (rows + 1))


def sweeps(rows: int, columns: int) -> int:
    """How often `multiply` goes down its right operand."""
    return math.prod(-(-whole // tile) for whole, tile in zip((rows, columns), tiling(rows, columns), strict=True))


def multiply(
    out: Tensor, left: Tensor, right: Callable[[Value, Sequence[int]], list[Value]], depth: Index, add: bool = False
) -> None:
    """`out[row, column] = sum(left[row, k] * right[k, column] for k in range(depth))`, added to `out` if `add`.

    `right(k, columns)` gives a vector for each of those columns. Each sum is one chain of fused multiply-adds, in the
    order of k, so its bits depend neither on the other rows nor on the tiling.
    """
    rows, columns = out.shape[0], out.shape[1] // LANES
    tile_rows, tile_columns = tiling(rows, columns)
    for tile in spans(rows, tile_rows):
        x, y = left.window(tile), out.window(tile)
        for first in range(0, columns, tile_columns):
            group = range(first, min(first + tile_columns, columns))
            places = [(row, Span(column * LANES)) for row in range(tile.size) for column in group]
            sums = [Variable(y[place] if add else vector(0)) for place in places]
            for k in loop(depth):
                weights = right(k, group)
                for row in range(tile.size):
                    factor = vector(x[row, k])
                    for weight, total in zip(weights, sums[row * len(group) :], strict=False):
                        total.value = fma(factor, weight, total.value)
            for place, total in zip(places, sums, strict=True):
                y[place] = total.value


def clear(x: Tensor) -> None:
    for span in spans(math.prod(x.shape)):
        x.reshape(-1)[span] = 0


class ReadAhead:
    """Prefetches a stream of memory at an even pace, so that reading it overlaps the arithmetic."""

    def __init__(self, start: Value, bytes_per_step: float) -> None:
        self._address, self._step = Variable(start), math.ceil(bytes_per_step)

    def step(self) -> None:
        for offset in range(0, self._step, CACHE_LINE):
            prefetch(self._address.value + offset)
        self._address.value += self._step


def across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a vector to a number, by halves."""
    for distance in (8, 4, 2, 1):
        x = combine(x, x.shuffle(x, [lane ^ distance for lane in range(LANES)]))
    return x.lane(0)


def transpose(rows: list[Value]) -> list[Value]:
    """Of 16 vectors. Each round swaps one bit of the row's number with that bit of the lane's."""
    for bit in (8, 4, 2, 1):
        low = [lane + (LANES - bit) * bool(lane & bit) for lane in range(LANES)]
        high = [lane + bit for lane in low]
        rows = [rows[row & ~bit].shuffle(rows[row | bit], high if row & bit else low) for row in range(LANES)]
    return rows


def exp(x: Value) -> Value:
    """As 2^n * exp(r), to about an ulp. It is 0 below -87, and infinite above 88."""
    shifted = fma(x, math.log2(math.e), ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, -_LN_2[1], fma(n, -_LN_2[0], x))
    series = functools.reduce(lambda tail, k: fma(tail, r, 1 / math.factorial(k)), range(6, -1, -1), vector(1 / 5040))
    power = ((shifted.bits_as(INTS) + 127) << 23).bits_as(FLOATS)
    return where(x < -87, 0, where(x > 88, math.inf, series * power))


def normalized(x: Tensor, norm: Any) -> Iterator[tuple[Span, Value]]:
    """The vectors of a row, after RMSNorm if there is one."""
    if norm:
        factor = inverse_rms(x, norm.eps)
    for span in spans(x.shape[0]):
        yield span, x[span] * factor * norm.scale[span] if norm else x[span]


def inverse_rms(x: Tensor, eps: float) -> Value:
    squares, (width,) = Variable(vector(0)), x.shape
    for span in spans(width):
        squares.value = fma(x[span], x[span], squares.value)
    return 1 / call("llvm.sqrt.f32", FLOAT, across_lanes(Value.__add__, squares.value) / width + eps)


def padded(width: int) -> int:
    """A length for rows that are read side by side: whole vectors, and an odd number, or they share a cache set."""
    return (-(-width // LANES) | 1) * LANES


def even_share(total: int, most: int) -> int:
    """The size of the fewest, and most equal, parts of at most `most`."""
    return -(-total // -(-total // most))
