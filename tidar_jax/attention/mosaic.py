"""Split-KV decode attention for the H100, in Pallas Mosaic GPU.

The keys of a KV head form one sequence of tiles: the live tiles of the cache, then the pass's own.
A block takes one tile of queries through one *split*, an even share of that sequence, and XLA merges
the splits by their log-sum-exps.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Int8, Shaped

from tidar_jax.attention.masks import KeysValues, TreeMask
from tidar_jax.attention.softmax import HIDDEN_SCORE, Part, merge

MULTIPROCESSORS = 132
TILE = 64  # Of queries and of keys alike. A wgmma always has 64 rows.
STAGES = 3  # 96 KiB at head_dim 128, so two blocks share an SM and one's softmax hides the other's wgmma.

Ref = Any  # Pallas has no public type for a reference to memory.
Scalar = Int[Array, ""]
Scores = Float[Array, "tile tile"]


class _Running(NamedTuple):
    """A `Part` in registers: `total` and `peak` are vectors, and `peak` is an exponent of 2."""

    weighted: Float[Array, "tile head_dim"]
    total: Float[Array, " tile"]
    peak: Float[Array, " tile"]


def attend_tree(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    own: KeysValues,
    cache: KeysValues,
    mask: TreeMask,
    *,
    interpret: Any = None,
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """`xla.attend_tree`, with the same float32 result. Given `InterpretGPUParams`, it runs on the CPU."""
    _check_supported(queries, own, cache, mask)
    batch, kv_heads, group, rows, _ = queries.shape
    blocks_per_split = batch * kv_heads * pl.cdiv(group * rows, TILE)
    most_key_tiles = cache.keys.shape[2] // TILE + pl.cdiv(rows, TILE)
    splits = min(pl.cdiv(MULTIPROCESSORS, blocks_per_split), most_key_tiles)
    return _attend_in_splits(queries, own, cache, mask, splits, interpret)


@functools.partial(jax.jit, static_argnames=("splits", "interpret"))  # Traced once for all layers.
def _attend_in_splits(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    own: KeysValues,
    cache: KeysValues,
    mask: TreeMask,
    splits: int,
    interpret: Any,
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    batch, kv_heads, group, rows, head_dim = queries.shape
    folded = queries.reshape(batch, kv_heads, group * rows, head_dim)
    # One array, so that padding all three costs one launch.
    packed = jnp.concatenate([_pad_to_tiles(x, axes=(2,)) for x in (folded, own.keys, own.values)], axis=2)
    # The same in every layer, so XLA builds it once a pass.
    visible = _pad_to_tiles(jnp.tile(mask.visible, (1, group, 1)), axes=(1, 2)).astype(jnp.int8)

    padded_rows = visible.shape[1]
    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    stages = plgpu.SMEM((STAGES, TILE, head_dim), queries.dtype, transforms=swizzled)
    outputs, log_totals = plgpu.kernel(
        _attend_split,
        out_type=(
            jax.ShapeDtypeStruct((splits, batch, kv_heads, padded_rows, head_dim), queries.dtype),
            jax.ShapeDtypeStruct((splits, batch, kv_heads, padded_rows), jnp.float32),
        ),
        scratch_types=(stages, stages, plgpu.Barrier(num_arrivals=2, num_barriers=STAGES)),
        grid=(batch, kv_heads, padded_rows // TILE, splits),
        grid_names=("batch", "kv_head", "query_tile", "split"),
        kernel_name="attend_tree",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(mask.length.astype(jnp.int32), visible, packed, cache.keys, cache.values)

    merged = _merge_splits(outputs[:, :, :, : group * rows], log_totals[:, :, :, : group * rows])
    return merged.reshape(queries.shape)


def _attend_split(
    lengths: Int[Ref, " batch"],
    visible: Int8[Ref, "batch padded_rows own_keys"],
    packed: Float[Ref, "batch kv_heads padded_rows+2*own_keys head_dim"],
    cache_keys: Float[Ref, "batch kv_heads capacity head_dim"],
    cache_values: Float[Ref, "batch kv_heads capacity head_dim"],
    outputs: Float[Ref, "splits batch kv_heads padded_rows head_dim"],
    log_totals: Float[Ref, "splits batch kv_heads padded_rows"],
    staged_keys: Float[Ref, "stages tile head_dim"],
    staged_values: Float[Ref, "stages tile head_dim"],
    arrived: Ref,
) -> None:
    """One block, which is one warpgroup: a tile of queries attends to one split of the key tiles."""
    batch, head, split = (lax.axis_index(name) for name in ("batch", "kv_head", "split"))
    rows = _span(lax.axis_index("query_tile"))
    splits, *_, head_dim = outputs.shape
    query_tiles, own_tiles = (size // TILE for size in visible.shape[1:])

    length = jnp.minimum(lengths[batch], cache_keys.shape[2])
    full_tiles, cache_tiles = lax.div(length, TILE), lax.div(length + TILE - 1, TILE)
    start, stop = (lax.div((cache_tiles + own_tiles) * edge, splits) for edge in (split, split + 1))

    def stage_of(tile: Scalar) -> Scalar:
        return lax.rem(tile, STAGES)

    def fetch(tile: Scalar) -> None:
        stage = stage_of(tile)

        def copy(source: Ref, index: Scalar, staged: Ref) -> None:
            plgpu.copy_gmem_to_smem(source.at[batch, head, _span(index)], staged.at[stage], arrived.at[stage])

        @pl.when((tile < stop) & (tile < cache_tiles))
        def _from_cache() -> None:
            copy(cache_keys, tile, staged_keys)
            copy(cache_values, tile, staged_values)

        @pl.when((tile < stop) & (tile >= cache_tiles))
        def _from_own() -> None:
            index = query_tiles + tile - cache_tiles
            copy(packed, index, staged_keys)
            copy(packed, index + own_tiles, staged_values)

    for ahead in range(STAGES):
        fetch(start + ahead)
    queries = plgpu.load(packed.at[batch, head, rows], layout=plgpu.Layout.WGMMA, optimized=False)

    def hide_nothing(tile: Scalar, scores: Scores) -> Scores:
        return scores

    def hide_dead_keys(tile: Scalar, scores: Scores) -> Scores:
        live = length - tile * TILE
        # A zero weight would not silence a NaN, so the dead values are cleared too.
        values = staged_values.at[stage_of(tile)]
        values[...] = jnp.where(_iota(values.shape, axis=0) < live, values[...], 0)
        plgpu.commit_smem()  # Or the wgmma may read the old values.
        return jnp.where(_iota(scores.shape, axis=1) < live, scores, HIDDEN_SCORE)

    def hide_unseen_rows(tile: Scalar, scores: Scores) -> Scores:
        window = visible.at[batch, rows, _span(tile - cache_tiles)]
        seen = plgpu.load(window, layout=plgpu.Layout.WGMMA, optimized=False)
        return jnp.where(seen != 0, scores, HIDDEN_SCORE)

    def add_tile(hide: Callable[[Scalar, Scores], Scores], tile: Scalar, so_far: _Running) -> _Running:
        stage = stage_of(tile)
        plgpu.barrier_wait(arrived.at[stage])
        scores = hide(tile, _score(queries, staged_keys.at[stage]))
        so_far = _accumulate(so_far, scores, staged_values.at[stage])
        # Both wgmmas have finished, and a copy first waits for all four warps: the stage is free.
        fetch(tile + STAGES)
        return so_far

    running = _nothing_seen(head_dim)
    for hide, first, last in (
        (hide_nothing, start, jnp.minimum(stop, full_tiles)),
        (hide_dead_keys, jnp.maximum(start, full_tiles), jnp.minimum(stop, cache_tiles)),
        (hide_unseen_rows, jnp.maximum(start, cache_tiles), stop),
    ):
        running = lax.fori_loop(first, last, functools.partial(add_tile, hide), running)

    # Every copy that was started has been awaited, so the output can leave through a stage.
    leaving = staged_keys.at[0]
    leaving[...] = (running.weighted * _per_row(1 / running.total, head_dim)).astype(outputs.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(leaving, outputs.at[split, batch, head, rows])
    log_totals[split, batch, head, rows] = running.peak * math.log(2) + jnp.log(running.total)
    plgpu.wait_smem_to_gmem(0)


def _nothing_seen(head_dim: int) -> _Running:
    """As if one hidden key of value zero had been seen, so that an empty split does not divide by zero."""
    by_row = plgpu.Layout.WGMMA.reduce(1)
    return _Running(
        weighted=plgpu.layout_cast(jnp.zeros((TILE, head_dim), jnp.float32), plgpu.Layout.WGMMA),
        total=plgpu.layout_cast(jnp.ones(TILE, jnp.float32), by_row),
        peak=plgpu.layout_cast(jnp.full(TILE, HIDDEN_SCORE, jnp.float32), by_row),
    )


def _score(queries: Float[Array, "tile head_dim"], keys: Float[Ref, "tile head_dim"]) -> Scores:
    """Scores as exponents of 2, the base that the hardware has."""

    def multiply(accumulator: Ref) -> Scores:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        return accumulator[...]

    products = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
    return products * (math.log2(math.e) / math.sqrt(queries.shape[1]))


def _accumulate(so_far: _Running, scores: Scores, values: Float[Ref, "tile head_dim"]) -> _Running:
    """One step of the online softmax."""
    peak = jnp.maximum(so_far.peak, scores.max(axis=1))
    decay = jnp.exp2(so_far.peak - peak)
    weights = jnp.exp2(scores - _per_row(peak, TILE))
    total = decay * so_far.total + weights.sum(axis=1)

    def add_values(accumulator: Ref) -> None:
        plgpu.wgmma(accumulator, weights.astype(values.dtype), values)

    decayed = so_far.weighted * _per_row(decay, values.shape[1])
    return _Running(pl.run_state(add_values)(plgpu.ACC.init(decayed)), total, peak)


def _merge_splits(
    outputs: Float[Array, "splits *rows head_dim"], log_totals: Float[Array, "splits *rows"]
) -> Float[Array, "*rows head_dim"]:
    """A single reduction, which is a single launch. A softmax over the splits takes up to four."""

    def join(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        # A finished output is a part whose total is one and whose peak is its log-sum-exp.
        both = merge(*(Part(output, jnp.float32(1), log_total) for output, log_total in (first, second)))
        return both.output(), both.peak + jnp.log(both.total)

    splits = outputs.astype(jnp.float32), jnp.broadcast_to(log_totals[..., None], outputs.shape)
    merged, _ = lax.reduce(splits, (jnp.float32(0), jnp.float32(HIDDEN_SCORE)), join, dimensions=(0,))
    return merged


def _span(tile: Scalar) -> pl.Slice:
    return pl.ds(tile * TILE, TILE)


def _iota(shape: tuple[int, ...], axis: int) -> Int[Array, "tile columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _per_row(vector: Float[Array, " tile"], columns: int) -> Float[Array, "tile columns"]:
    return lax.broadcast_in_dim(vector, (TILE, columns), (0,))


def _pad_to_tiles(array: Shaped[Array, "..."], axes: tuple[int, ...]) -> Shaped[Array, "..."]:
    return jnp.pad(array, [(0, -size % TILE if axis in axes else 0) for axis, size in enumerate(array.shape)])


def _check_supported(queries: Array, own: KeysValues, cache: KeysValues, mask: TreeMask) -> None:
    dtypes = {array.dtype.name for array in jax.tree.leaves((queries, own, cache))}
    if dtypes not in ({"bfloat16"}, {"float16"}):
        raise ValueError(
            "Mosaic attention needs queries, keys and values all in bfloat16 or all in float16, "
            f"not {' and '.join(sorted(dtypes))}."
        )
    if queries.ndim != 5 or queries.size == 0:
        raise ValueError(
            "Mosaic attention needs non-empty queries of shape [batch, kv_heads, group, rows, head_dim], "
            f"not {queries.shape}."
        )
    batch, kv_heads, _, rows, head_dim = queries.shape
    if head_dim not in (64, 128):
        raise ValueError(f"Mosaic attention needs a head_dim of 64 or 128, not {head_dim}.")
    capacity = cache.keys.shape[-2]
    if capacity == 0 or capacity % TILE:
        raise ValueError(
            f"Mosaic attention needs a cache capacity that is a positive multiple of {TILE}, not {capacity}."
        )
    for name, array, shape in (
        ("own.keys", own.keys, (batch, kv_heads, rows, head_dim)),
        ("own.values", own.values, (batch, kv_heads, rows, head_dim)),
        ("cache.keys", cache.keys, (batch, kv_heads, capacity, head_dim)),
        ("cache.values", cache.values, (batch, kv_heads, capacity, head_dim)),
        ("mask.length", mask.length, (batch,)),
        ("mask.visible", mask.visible, (batch, rows, rows)),
    ):
        if array.shape != shape:
            raise ValueError(f"Queries of shape {queries.shape} need {name} of shape {shape}, not {array.shape}.")
