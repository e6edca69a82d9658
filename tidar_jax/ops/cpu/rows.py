"""The small kernels, which treat each row alone: the embedding, the last norm, and RoPE's sines."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from tidar_jax.ops.cpu.language import FLOAT, LANES, Tensor, call, loop, maximum, minimum, where
from tidar_jax.ops.cpu.launch import Grid, by_rows, floats, launch, require_shape
from tidar_jax.ops.cpu.maths import normalized
from tidar_jax.ops.cpu.panels import Panels
from tidar_jax.ops.xla import Elementwise, Norm


def look_up(table: Panels, tokens: Int[Array, " *rows"]) -> Float[Array, "*rows width"]:
    @by_rows
    def run(tokens: Array, table: Panels) -> Array:
        return launch(_look_up, (tokens, table), (floats(*tokens.shape, table.shape[1]),))[0]

    table.require("the embedding", *table.shape)
    return run(tokens.astype(np.int32), table)


def _look_up(grid: Grid, tokens: Tensor, table: Any, out: Tensor) -> None:
    (vocab, width), tokens = table.shape, tokens.reshape(-1)
    for (row,) in grid.stage(*tokens.shape):
        token = minimum(maximum(where(tokens[row] < 0, tokens[row] + vocab, tokens[row]), 0), vocab - 1)  # as in JAX
        half, place = token // table.half, token % table.half
        for k in loop(width):
            if table.is_paired:
                word = table.values[place // LANES, k, place % LANES]
                weight = where(half == 0, word << 16, word & -(2**16)).bits_as(FLOAT)
            else:
                weight = table.values[place // LANES, k, half * LANES + place % LANES]
            out.reshape(-1, width)[row, k] = weight * table.scale[token] if table.scale else weight


def normalize(x: Float[Array, "*rows width"], norm: Norm) -> Float[Array, "*rows width"]:
    require_shape("its input", x, np.float32, *x.shape)
    require_shape("the norm", norm.scale, np.float32, x.shape[-1])
    return launch(_normalize, (x, norm), (floats(*x.shape),))[0]


def _normalize(grid: Grid, x: Tensor, norm: Norm, out: Tensor) -> None:
    x, out = x.reshape(-1, x.shape[-1]), out.reshape(-1, x.shape[-1])
    for (row,) in grid.stage(x.shape[0]):
        for span, value in normalized(x[row], norm):
            out[row, span] = value


def elementwise(function: Elementwise, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """By the C library, a number at a time. XLA's result for a number may depend on the shape of its array."""
    require_shape("its input", x, np.float32, *x.shape)
    return launch(_elementwise, (x,), (floats(*x.shape),), function=function)[0]


def _elementwise(grid: Grid, x: Tensor, out: Tensor, function: Elementwise) -> None:
    x, out = x.reshape(-1), out.reshape(-1)
    for tile in grid.spans(x.shape[0], 1024):
        for index in loop(tile.start + tile.size, tile.start):
            out[index] = call(f"{function}f", FLOAT, x[index])
