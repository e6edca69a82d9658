"""What one warpgroup does with a tile in its registers: products on the tensor cores, and the online softmax."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from tidar_jax.ops.attention import HIDDEN_SCORE
from tidar_jax.ops.tiling import pad_to

ROWS = 64  # a wgmma always has as many

MATRIX = plgpu.Layout.WGMMA
BY_ROW, BY_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)

Ref = Any  # Pallas has no public type for a reference to memory.
Scalar = Int[Array, ""]
Tile = Float[Array, "rows columns"]


class Softmax(NamedTuple):
    """An `OnlineSoftmax` in registers. Its max is an exponent of 2, the base that the hardware has."""

    weighted: Float[Array, "rows head_dim"]
    denominator: Float[Array, " rows"]
    running_max: Float[Array, " rows"]

    @classmethod
    def empty(cls, head_dim: int) -> Self:
        """As if one hidden key of value zero had been seen, so that a row that sees no other stays finite."""
        denominator, running_max = (
            plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), BY_ROW) for value in (1, HIDDEN_SCORE)
        )
        return cls(zeros(head_dim), denominator, running_max)

    def add(self, products: Tile, values: Float[Ref, "columns head_dim"]) -> "Softmax":
        """`products` are of queries and keys, unscaled, and -inf where hidden."""
        columns, head_dim = values.shape
        running_max = jnp.maximum(self.running_max, products.max(axis=1) * exponent_scale(head_dim))
        decay = jnp.exp2(self.running_max - running_max)
        weights = jnp.exp2(products * exponent_scale(head_dim) - per_row(running_max, columns))
        denominator = decay * self.denominator + weights.sum(axis=1)
        (weighted,) = add_products((self.weighted * per_row(decay, head_dim), weights, values))
        return Softmax(weighted, denominator, running_max)

    def output(self) -> Float[Array, "rows head_dim"]:
        return self.weighted * per_row(1 / self.denominator, self.weighted.shape[1])

    def log2_total(self) -> Float[Array, " rows"]:
        return self.running_max + jnp.log(self.denominator) * math.log2(math.e)


def exponent_scale(head_dim: int) -> float:
    """From the product of a query and a key to its score, as an exponent of 2."""
    return math.log2(math.e) / math.sqrt(head_dim)


def row_products(*pairs: tuple[Any, Ref]) -> list[Tile]:
    """`left @ right.T` for each pair. All are under way before the first is awaited."""

    def multiply(*accumulators: Ref) -> list[Tile]:
        for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(multiply, *(plgpu.ACC((ROWS, right.shape[0]), jnp.float32) for _, right in pairs))


def add_products(*terms: tuple[Tile, Tile, Ref]) -> tuple[Tile, ...]:
    """`total + left @ right` for each term."""
    factors = [(left.astype(right.dtype), right) for _, left, right in terms]

    def multiply(accumulators: tuple[Ref, ...]) -> None:
        for accumulator, (left, right) in zip(accumulators, factors, strict=True):
            plgpu.wgmma(accumulator, left, right)

    return pl.run_state(multiply)(tuple(plgpu.ACC.init(total) for total, _, _ in terms))


def shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory. 16-bit arrays feed the tensor cores, which want them tiled and swizzled."""
    columns = min(shape[-1], 64)
    swizzled = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=swizzled if jnp.dtype(dtype).itemsize == 2 else ())


def store(value: Tile, through: Ref, destination: Ref) -> None:
    """Write a tile out through shared memory that is no longer in use."""
    through[...] = value.astype(through.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(through, destination)
    plgpu.wait_smem_to_gmem(0)


def clear_from(row: Scalar, values: Ref) -> None:
    """For the dead part of a cache, where a zero weight would not silence a NaN."""
    values[...] = jnp.where(iota(values.shape, axis=0) < row, values[...], 0)
    plgpu.commit_smem()  # Or the wgmma may read the old values.


def load(source: Ref, layout: Any) -> Array:
    return plgpu.load(source, layout=layout, optimized=False)


def zeros(columns: int) -> Tile:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), MATRIX)


def iota(shape: tuple[int, ...], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def keys_of(tile: Scalar) -> Int[Array, "rows columns"]:
    """The position of each score's key, in this tile of a cache."""
    return iota((ROWS, ROWS), axis=1) + tile * ROWS


def bound(positions: Int[Ref, " rows"]) -> Int[Array, "rows columns"]:
    """A position for each row, to compare with `keys_of`."""
    return per_row(load(positions, BY_ROW), ROWS)


def per_row(vector: Shaped[Array, " rows"], columns: int) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(vector, (ROWS, columns), (0,))


def per_column(vector: Shaped[Array, " columns"]) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(vector, (ROWS, len(vector)), (1,))


def span(index: Scalar | int, size: int = ROWS) -> pl.Slice:
    return pl.ds(index * size, size)


# Launching the kernels of a decode pass.


def launch(kernel: functools.partial[None], grid: tuple[int, ...], inputs: Any, outputs: Any, **options: Any) -> Any:
    """Runs `kernel(place in the grid, *inputs, *outputs)`. Both may be trees, and `outputs` holds shapes."""
    names, (shapes, structure) = tuple(f"axis_{axis}" for axis in range(len(grid))), jax.tree.flatten(outputs)

    def body(*refs: Ref) -> None:
        kernel(tuple(map(lax.axis_index, names)), *jax.tree.unflatten(jax.tree.structure((*inputs, *outputs)), refs))

    call = plgpu.kernel(
        body,
        out_type=shapes,
        grid=grid,
        grid_names=names,
        kernel_name=kernel.func.__name__.strip("_"),
        compiler_params=plgpu.CompilerParams(approx_math=True, **options),
    )
    return jax.tree.unflatten(structure, call(*jax.tree.leaves(inputs)))


def copyable(matrix: Shaped[Array, "*batch rows columns"]) -> Shaped[Array, "*batch padded_rows columns"]:
    """The copy engine takes rows in eights, or fewer than eight. It fills what lies beyond them with zeros."""
    return matrix if matrix.shape[-2] < 8 else pad_to(8, matrix, axes=(matrix.ndim - 2,))


def load_vector(source: Shaped[Ref, " length"]) -> Shaped[Array, " length"]:
    """Shared between the four warps where its length allows, and else held by each. That length is in 32s."""
    if source.shape[0] % 128 == 0:
        layout = plgpu.Layout.WG_STRIDED(source.shape, vec_size=4 if source.shape[0] % 512 == 0 else 1)
    else:
        # In pairs, since a thread cannot store under four bytes.
        size, lanes = (64, (-2,)) if source.shape[0] % 64 == 0 else (32, (plgpu.Replicated(2), -2))
        tiling = plgpu.Tiling(((size,), (2,)))
        layout = plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=lanes, vector_dim=-1)
    return plgpu.load(source, layout=layout, optimized=False)
