"""A matmul for few rows, which streams the weights past them as fast as the memory gives them.

A block takes 64 rows, a tile of the outputs and one split of the inputs. Tiles and splits follow from the weight's
shape alone, so a row's bits do not depend on the other rows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from tidar_jax.ops import xla
from tidar_jax.ops.mosaic import tiles
from tidar_jax.ops.mosaic.tiles import ROWS, Ref, Scalar, Tile, copyable, launch, load_vector, span
from tidar_jax.ops.tiling import MULTIPROCESSORS, pad_to
from tidar_jax.ops.xla import Finish, Gate, Heads, Linear, Norm, Quantized, Residual

MOST_ROWS = 128  # beyond these a matmul waits for arithmetic, at which XLA's is far better
STEP = 64  # inputs in a stage: the 128 bytes of a swizzled row
WIDEST = 128
_LARGEST_RANK = 64  # of a LoRA that fits in shared memory and registers beside any tile
SHARED_BYTES = 216 * 1024  # of a multiprocessor's, which two blocks share where there are more blocks than those


class Plan(NamedTuple):
    """A block has `tile` outputs from each of `parts` parts of the weight: a gate and what it gates, or else one."""

    parts: int
    tile: int
    splits: int

    @classmethod
    def create(cls, outputs: int, inputs: int, finish: Finish | None) -> "Plan":
        parts = 2 if isinstance(finish, Gate) else 1
        fitting = [size for size in range(8, WIDEST + 1, 8) if outputs // parts % size == 0]
        steps = inputs // STEP
        most_splits = min(max(steps // 8, 1), 8) if isinstance(finish, Residual | Heads) else 1

        def plan(tile: int) -> Plan:
            return cls(parts, tile, min(max(MULTIPROCESSORS // (outputs // parts // tile), 1), most_splits))

        def bytes_of_a_multiprocessor(plan: Plan) -> float:
            waves = -(-outputs // parts // plan.tile * plan.splits // MULTIPROCESSORS)
            return waves * (parts * plan.tile + ROWS) / plan.splits

        return min(map(plan, fitting), key=bytes_of_a_multiprocessor)


def project(
    x: Float[Array, "*rows inputs"], linear: Linear, dtype: str, norm: Norm | None = None, finish: Finish | None = None
) -> Any:
    """`xla.project`, except that heads and gated outputs are already rounded to `dtype`."""
    *shape, inputs = x.shape
    count, lora, has_splits = x.size // inputs, linear.lora, isinstance(finish, Residual | Heads)
    fits = inputs % STEP == 0 and linear.outputs % (32 if has_splits else 16) == 0 and count <= MOST_ROWS
    fits &= not lora or lora.up.shape[1] <= _LARGEST_RANK
    if not (fits and _has_kernel(finish)) or isinstance(linear.weight, Quantized):
        return xla.project(x, linear, dtype, norm, finish)

    rows = copyable(normalize(x, norm, dtype).reshape(count, inputs))
    plan, adapter = Plan.create(linear.outputs, inputs, finish), None
    if lora:
        down, up = cast(tuple[Array, Array], (lora.down, lora.up))
        rank = max(pl.next_power_of_2(len(down)), 16)
        gains = pad_to(ROWS, jnp.float32(lora.scale * lora.is_mask.ravel()), axes=(0,))
        adapter = pad_to(rank, down.astype(dtype), axes=(0,)), pad_to(rank, up.astype(dtype), axes=(1,)), gains
    width, is_gated = linear.outputs // plan.parts, plan.parts == 2
    grid = width // plan.tile, plan.splits, -(-count // ROWS)  # blocks that read the same weights start together
    (y,) = launch(
        functools.partial(_project, plan=plan, room=SHARED_BYTES // (1 + (math.prod(grid) > MULTIPROCESSORS))),
        grid,
        (rows, linear.weight.astype(dtype), linear.bias, adapter),
        (jax.ShapeDtypeStruct((plan.splits, len(rows), width), dtype if is_gated else jnp.float32),),
        reduction_scratch_bytes=0,
    )
    if isinstance(finish, Heads):
        return into_heads(finish, y, dtype)
    return add_to(finish.stream, y) if isinstance(finish, Residual) else y[0, :count].reshape(*shape, width)


def _has_kernel(finish: Finish | None) -> bool:
    """What only Gemma has is left to XLA, as its heads are too large for our attention anyway."""
    match finish:
        case None | Residual(norm=None, scale=None) | Gate(activation="silu", gated=None):
            return True
        case Heads(value_eps=None, values_from_keys=False):
            return finish.kv_heads > 0
    return False


def _project(
    place: Sequence[Scalar], x: Ref, weight: Ref, bias: Ref, adapter: Any, y: Ref, *, plan: Plan, room: int
) -> None:
    output_tile, split, row_tile = place
    down, up, gains = cast(Any, adapter or (None, None, None))
    count, width = y.shape[1:]
    outputs = [span(part * (width // plan.tile) + output_tile, plan.tile) for part in range(plan.parts)]

    def multiply(*staged_up: Ref) -> list[Tile]:
        """With a LoRA, its first matrix is one more part of the weight, and its second is applied to this split."""
        sources = [(weight, rows) for rows in outputs] + ([(down, pl.ds(0, down.shape[0]))] if adapter else [])
        products = _stream(
            x, row_tile, sources, split, plan.splits, room - sum(2 * math.prod(each.shape) for each in staged_up[:-1])
        )
        if adapter:
            *buffers, arrived = staged_up
            for rows, buffer in zip(outputs, buffers, strict=True):
                plgpu.copy_gmem_to_smem(up.at[rows], buffer, arrived)
            gain, low = tiles.load(gains.at[span(row_tile)], tiles.BY_ROW), products.pop()
            low = (low * tiles.per_row(gain, low.shape[1])).astype(up.dtype)
            plgpu.barrier_wait(arrived)
            is_mask = tiles.per_row(gain, plan.tile) != 0
            for part, buffer in enumerate(buffers):
                (change,) = tiles.row_products((low, buffer))
                products[part] = jnp.where(is_mask, products[part] + change, products[part])
        return products

    for_up = [tiles.shared((plan.tile, up.shape[1]), up.dtype)] * plan.parts if adapter else []
    products = pl.run_scoped(multiply, *for_up, *[plgpu.Barrier(num_arrivals=plan.parts)] * bool(adapter))
    if bias is not None:
        biases = (tiles.per_column(tiles.load(bias.at[rows], tiles.BY_COLUMN)) for rows in outputs)
        products = [x + b.astype(jnp.float32) * jnp.float32(split == 0) for x, b in zip(products, biases, strict=True)]
    result = products[0] if plan.parts == 1 else products[0] / (1 + jnp.exp(-products[0])) * products[1]

    def store(through: Ref) -> None:
        through[...] = result.astype(y.dtype)
        plgpu.commit_smem()
        kept = min(count, ROWS)
        plgpu.copy_smem_to_gmem(through.at[:kept], y.at[split, pl.ds(row_tile * ROWS, kept), outputs[0]])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, plgpu.SMEM(result.shape, y.dtype))


def _stream(
    x: Ref, row_tile: Scalar, sources: Sequence[tuple[Ref, pl.Slice]], split: Scalar, splits: int, room: int
) -> list[Tile]:
    """A tile of `x` times these rows of each source, over one split of the inputs, in `room` shared bytes."""
    steps, sizes = x.shape[1] // STEP, [int(rows.size) for _, rows in sources]
    start, stop = (lax.div(steps * edge, splits) for edge in (split, split + 1))
    stages = min(max(room // (2 * STEP * (ROWS + sum(sizes))), 2), -(-steps // splits))
    count = min(-(-x.shape[0] // 8) * 8, ROWS)  # a stage's other rows hold anything, and their products are dropped

    def run(staged_x: Ref, staged: Sequence[Ref], arrived: Ref, sums: Sequence[Ref]) -> list[Tile]:
        def fetch_weights(step: Scalar) -> None:
            stage = lax.rem(step, stages)
            for (source, rows), buffer in zip(sources, staged, strict=True):
                plgpu.copy_gmem_to_smem(source.at[rows, span(step, STEP)], buffer.at[stage], arrived.at[stage])

        def fetch_rows(step: Scalar) -> None:
            stage, window = lax.rem(step, stages), x.at[pl.ds(row_tile * ROWS, count), span(step, STEP)]
            plgpu.copy_gmem_to_smem(window, staged_x.at[stage, :count], arrived.at[stage])

        filled = jnp.minimum(start + stages, stop)
        pl.loop(start, filled)(fetch_weights)
        pl.loop(start, filled)(fetch_rows)

        @pl.loop(start, stop)
        def _(step: Scalar) -> None:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(arrived.at[stage])
            for total, buffer in zip(sums, staged, strict=True):
                plgpu.wgmma(total, staged_x.at[stage], buffer.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(len(sums))  # for the last step's products, whose stage is then free

            @pl.when((step > start) & (step - 1 + stages < stop))
            def _refill() -> None:
                fetch_weights(step - 1 + stages)
                fetch_rows(step - 1 + stages)

        return [total[...] for total in sums]

    staged_x, *staged = (tiles.shared((stages, size, STEP), x.dtype) for size in (ROWS, *sizes))
    arrived = plgpu.Barrier(num_arrivals=1 + len(sources), num_barriers=stages)

    def with_stages(staged_x: Ref, staged: Sequence[Ref], arrived: Ref) -> list[Tile]:
        sums = [plgpu.ACC((ROWS, size), jnp.float32) for size in sizes]
        return pl.run_scoped(lambda *sums: run(staged_x, staged, arrived, sums), *sums)

    return pl.run_scoped(with_stages, staged_x, staged, arrived)


# What comes between two matmuls: adding up a matmul's splits, RMSNorm and RoPE. A block takes one row, or one head.


Splits = Float[Array, "splits padded_rows outputs"]


def normalize(x: Float[Array, "*rows width"], norm: Norm | None, dtype: str = "float32") -> Float[Array, "*rows width"]:
    if norm is None or x.shape[-1] % 32:
        return xla.normalize(x, norm).astype(dtype)
    rows = x.reshape(-1, x.shape[-1])
    (normalized,) = launch(
        functools.partial(_normalize), (len(rows),), (rows, norm), (jax.ShapeDtypeStruct(rows.shape, dtype),)
    )
    return normalized.reshape(x.shape)


def add_to(stream: Float[Array, "*rows width"], splits: Splits) -> Float[Array, "*rows width"]:
    rows = stream.reshape(-1, stream.shape[-1])
    size = math.gcd(rows.shape[1], 1024)
    grid, total = (len(rows), rows.shape[1] // size), jax.ShapeDtypeStruct(rows.shape, jnp.float32)
    return launch(functools.partial(_add, size=size), grid, (rows, splits), (total,))[0].reshape(stream.shape)


def into_heads(heads: Heads, splits: Splits, dtype: str) -> tuple[Array, Array, Array]:
    """`heads` of the splits' sum, in `dtype`."""
    batch, rows, half = heads.rotation.cos.shape
    counts = heads.query_heads(splits.shape[2]), heads.kv_heads, heads.kv_heads
    shapes = tuple(jax.ShapeDtypeStruct((batch, each, rows, 2 * half), dtype) for each in counts)
    return launch(functools.partial(_into_heads), (batch, rows, sum(counts)), (heads, splits), shapes)


def _normalize(place: tuple[Scalar], rows: Ref, norm: Any, normalized: Ref) -> None:
    (x,) = _rms_norm([load_vector(rows.at[place])], norm)
    normalized[place] = x.astype(normalized.dtype)


def _add(place: tuple[Scalar, Scalar], stream: Ref, splits: Ref, total: Ref, *, size: int) -> None:
    row, columns = place[0], span(place[1], size)
    total[row, columns] = load_vector(stream.at[row, columns]) + _sum(splits, row, columns)


def _into_heads(place: tuple[Scalar, ...], heads: Any, splits: Ref, queries: Ref, keys: Ref, values: Ref) -> None:
    (batch, row, head), rotation = place, heads.rotation
    _, rows, half = rotation.cos.shape
    halves = [_sum(splits, batch * rows + row, span(2 * head + side, half)) for side in range(2)]
    cos, sin = (load_vector(table.at[batch, row]) for table in (rotation.cos, rotation.sin))

    def write(target: Ref, index: Scalar, norm: Any) -> None:
        first, second = _rms_norm(halves, norm)
        if target is not values:
            first, second = first * cos - second * sin, second * cos + first * sin
        x = jnp.concatenate([first, second])
        if target is queries and rotation.query_scale is not None:
            x *= rotation.query_scale[batch, row]
        target[batch, index, row] = x.astype(target.dtype)

    for target, norm in (queries, heads.query_norm), (keys, heads.key_norm), (values, None):
        pl.when((head >= 0) & (head < target.shape[1]))(functools.partial(write, target, head, norm))
        head -= target.shape[1]


def _sum(splits: Ref, row: Scalar, columns: pl.Slice) -> Float[Array, " columns"]:
    return functools.reduce(jnp.add, [load_vector(splits.at[split, row, columns]) for split in range(splits.shape[0])])


def _rms_norm(pieces: Sequence[Array], norm: Any) -> Sequence[Array]:
    """Of a vector that is held in equal pieces."""
    if norm is None:
        return pieces
    scales = [load_vector(norm.scale.at[span(index, len(piece))]) for index, piece in enumerate(pieces)]
    squares = functools.reduce(jnp.add, [piece * piece for piece in pieces]).sum()
    factor = lax.rsqrt(squares * (1 / norm.scale.shape[0]) + norm.eps)
    return [piece * factor * scale.astype(jnp.float32) for piece, scale in zip(pieces, scales, strict=True)]
