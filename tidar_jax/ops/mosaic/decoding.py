"""Decode attention whose bits do not depend on the shape of the draft.

A tensor core's sum depends on where each key lies in its tile, and a node's ancestors lie anywhere among a pass's rows.
So each row's last `RECENT` keys are added up one by one, oldest first. All its older keys are in the cache, and go
through the tensor cores in a fixed number of splits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from tidar_jax.config.errors import require
from tidar_jax.ops.attention import RECENT, KeysValues, TreeMask
from tidar_jax.ops.mosaic import prefill, tiles
from tidar_jax.ops.mosaic.projection import MOST_ROWS
from tidar_jax.ops.mosaic.tiles import Ref, Scalar, Softmax, copyable, launch, load_vector, span
from tidar_jax.ops.tiling import TILE, folded, require_supported

STAGES = 2
BLOCKS = 48  # for one row: splits of all the KV heads
RECENT_TILES = 2  # of the cache, which hold its part of any row's recent keys


def attend_tree(
    queries: Float[Array, "batch kv_heads group rows head_dim"], new: KeysValues, cache: KeysValues, mask: TreeMask
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """`xla.attend_tree`. The result is rounded to the inputs' dtype, and returned as float32."""
    require_supported(queries, new, cache, mask)
    (batch, kv_heads, group, rows, head_dim), capacity = queries.shape, cache.keys.shape[2]
    require(capacity and capacity % TILE == 0, f"the cache must be a positive multiple of {TILE}, not {capacity}")
    if not mask.is_shallow or rows > MOST_ROWS:
        return prefill.attend_tree(queries, new, cache, mask)

    length = jnp.minimum(mask.length, capacity).astype(jnp.int32)
    stop, recent = _recent_keys(length, mask)
    window = None if (start := mask.start) is None else (mask.earliest // TILE, folded(start, group))
    stop, splits = folded(stop, group), min(max(BLOCKS // kv_heads, 1), 16)
    by_row, scored_tiles = (batch, kv_heads, stop.shape[1]), RECENT_TILES + -(-rows // TILE)
    parts = launch(
        functools.partial(_attend_older),
        (splits + scored_tiles, stop.shape[1] // TILE, batch * kv_heads),  # the short blocks start last
        (length, stop, window, *jax.tree.map(copyable, (queries.reshape(batch, kv_heads, -1, head_dim), new)), cache),
        (
            jax.ShapeDtypeStruct((splits, *by_row, head_dim), queries.dtype),
            jax.ShapeDtypeStruct((splits, *by_row), jnp.float32),
            jax.ShapeDtypeStruct((batch, kv_heads, scored_tiles * TILE, head_dim), queries.dtype),
            jax.ShapeDtypeStruct((*by_row, scored_tiles * TILE), jnp.float32),
        ),
        reduction_scratch_bytes=0,
    )
    (attended,) = launch(
        functools.partial(_merge),
        (batch, rows, kv_heads * group),
        (recent, *parts),
        (jax.ShapeDtypeStruct((batch, rows, kv_heads * group, head_dim), queries.dtype),),
        reduction_scratch_bytes=0,
    )
    return attended.swapaxes(1, 2).reshape(queries.shape).astype(jnp.float32)


def _recent_keys(length: Int[Array, " batch"], mask: TreeMask) -> tuple[Int[Array, "batch rows"], Array]:
    """How many keys are older than each row's recent ones, and where those are among the scores, or else -1.

    The same in every layer, so XLA builds it once a pass.
    """
    ranks = mask.visible.cumsum(-1, dtype=jnp.int32)
    # Places in the row's own text, counted from the cache's end.
    places = ranks[..., -1:] - RECENT + jnp.arange(RECENT, dtype=jnp.int32)
    new_rows = (ranks[:, :, None] <= places[..., None]).sum(-1, dtype=jnp.int32)
    length, is_new = length[:, None, None], places >= 0
    is_seen = length + places >= 0
    if (start := mask.start) is not None:
        is_seen = jnp.where(
            is_new, jnp.take_along_axis(mask.new_seen, new_rows, -1), length + places >= start[..., None]
        )
    keys = jnp.where(is_new, RECENT_TILES * TILE + new_rows, length + places - _first_recent_tile(length) * TILE)
    return (length + jnp.minimum(places, 0))[..., 0], jnp.where(is_seen, keys, -1)


def _first_recent_tile(length: Array) -> Array:
    return lax.div(jnp.maximum(length - RECENT, 0), TILE)


def _attend_older(
    place: Sequence[Scalar],
    lengths: Int[Ref, " batch"],
    stops: Int[Ref, "batch folded_rows"],
    window: tuple[Int[Ref, " batch"], Int[Ref, "batch folded_rows"]] | None,
    queries: Float[Ref, "batch kv_heads folded_rows head_dim"],
    new: Any,
    cache: Any,
    outputs: Float[Ref, "splits batch kv_heads folded_rows head_dim"],
    log2_totals: Float[Ref, "splits batch kv_heads folded_rows"],
    scored_values: Float[Ref, "batch kv_heads scored_keys head_dim"],
    scores: Float[Ref, "batch kv_heads folded_rows scored_keys"],
) -> None:
    """A tile of queries attends to one split of the cache's tiles, or else only scores a tile of recent keys.

    A sliding `window` is the first tile that any row sees, and the first key that each one does.
    """
    (splits, _, kv_heads, _, head_dim), (split, query_tile, pair) = outputs.shape, place
    batch, head, rows = lax.div(pair, kv_heads), lax.rem(pair, kv_heads), span(query_tile)

    def run(held: Ref, keys: Ref, values: Ref, loaded: Ref, arrived: Ref) -> None:
        def copy(source: Ref, tile: Scalar, target: Ref, barrier: Ref) -> None:
            plgpu.copy_gmem_to_smem(source.at[batch, head, span(tile)], target, barrier)

        copy(queries, query_tile, held, loaded)
        length = lengths[batch]

        @pl.when(split < splits)
        def _attend() -> None:
            def turns_before(tile: Scalar) -> Scalar:
                return lax.div(tile + splits - 1 - split, splits)

            first_turn = turns_before(window[0][batch]) if window else jnp.int32(0)
            turns = turns_before(lax.div(length + TILE - 1, TILE))

            def fetch(turn: Scalar) -> None:
                @pl.when(turn < turns)
                def _() -> None:
                    stage = lax.rem(turn, STAGES)
                    for source, target in (cache.keys, keys), (cache.values, values):
                        copy(source, turn * splits + split, target.at[stage], arrived.at[stage])

            for turn in range(STAGES):
                fetch(first_turn + turn)
            stop = tiles.bound(stops.at[batch, rows])
            plgpu.barrier_wait(loaded)

            def add_tile(turn: Scalar, so_far: Softmax) -> Softmax:
                stage, tile = lax.rem(turn, STAGES), turn * splits + split
                plgpu.barrier_wait(arrived.at[stage])
                live = length - tile * TILE
                pl.when(live < TILE)(lambda: tiles.clear_from(live, values.at[stage]))
                (products,) = tiles.row_products((held, keys.at[stage]))
                is_seen = tiles.keys_of(tile) < stop
                if window:
                    is_seen &= tiles.keys_of(tile) >= tiles.bound(window[1].at[batch, rows])
                so_far = so_far.add(jnp.where(is_seen, products, -jnp.inf), values.at[stage])
                fetch(turn + STAGES)
                return so_far

            softmax = lax.fori_loop(first_turn, turns, add_tile, Softmax.empty(head_dim))
            log2_totals[split, batch, head, rows] = softmax.log2_total()
            tiles.store(softmax.output(), held, outputs.at[split, batch, head, rows])

        @pl.when(split >= splits)
        def _score() -> None:
            def fetch(source: Any, index: Scalar) -> None:
                for array, target in (source.keys, keys), (source.values, values):
                    copy(array, index, target.at[0], arrived.at[0])

            tile = split - splits
            in_cache = jnp.minimum(_first_recent_tile(length) + tile, cache.keys.shape[2] // TILE - 1)
            pl.when(tile < RECENT_TILES)(lambda: fetch(cache, in_cache))
            pl.when(tile >= RECENT_TILES)(lambda: fetch(new, tile - RECENT_TILES))
            plgpu.barrier_wait(loaded)
            plgpu.barrier_wait(arrived.at[0])
            # Cached and new values go into one array, so that the merge need not choose between two.
            gathered = scored_values.at[batch, head, span(tile)]
            pl.when(query_tile == 0)(lambda: plgpu.copy_smem_to_gmem(values.at[0], gathered))
            (products,) = tiles.row_products((held, keys.at[0]))
            scores[batch, head, rows, span(tile)] = products * tiles.exponent_scale(head_dim)
            plgpu.wait_smem_to_gmem(0)

    held, staged = (tiles.shared((*stages, TILE, head_dim), queries.dtype) for stages in ((), (STAGES,)))
    barriers = plgpu.Barrier(), plgpu.Barrier(num_arrivals=2, num_barriers=STAGES)
    pl.run_scoped(run, held, staged, staged, *barriers)


def _merge(
    place: Sequence[Scalar],
    recent: Int[Ref, "batch rows recent"],
    outputs: Float[Ref, "splits batch kv_heads folded_rows head_dim"],
    log2_totals: Float[Ref, "splits batch kv_heads folded_rows"],
    scored_values: Float[Ref, "batch kv_heads scored_keys head_dim"],
    scores: Float[Ref, "batch kv_heads folded_rows scored_keys"],
    attended: Float[Ref, "batch rows heads head_dim"],
) -> None:
    """One head of one row. A recent key merges like a split, whose output is its value and log-total its score."""
    (batch, row, head), (splits, _, kv_heads, *_) = place, outputs.shape
    rows, group = recent.shape[1], attended.shape[2] // kv_heads
    kv_head, folded_row = lax.div(head, group), lax.rem(head, group) * rows + row

    def of_split(split: int) -> tuple[Array, Array]:
        return log2_totals[split, batch, kv_head, folded_row], load_vector(
            outputs.at[split, batch, kv_head, folded_row]
        )

    def of_key(index: int) -> tuple[Array, Array]:
        key = recent[batch, row, index]
        place = lax.select(key >= 0, key, RECENT_TILES * TILE)  # the anchor's value is finite
        score = lax.select(key >= 0, scores[batch, kv_head, folded_row, place], -jnp.inf)
        return score, load_vector(scored_values.at[batch, kv_head, place])

    exponents, vectors = zip(*map(of_split, range(splits)), *map(of_key, range(RECENT)), strict=True)
    highest = functools.reduce(lax.max, exponents)
    weights = [lax.exp2(lax.sub(exponent, highest)) for exponent in exponents]
    weighted = [weight * vector.astype(jnp.float32) for weight, vector in zip(weights, vectors, strict=True)]
    output = functools.reduce(lax.add, weighted) * (1 / functools.reduce(lax.add, weights))
    attended[batch, row, head] = output.astype(attended.dtype)


# Writing a pass's keys and values into the cache, for all layers in one launch.


def append(
    cached: Any, new: Any, rows: Int[Array, "batch path"], length: Int[Array, " batch"], count: Int[Array, " batch"]
) -> Any:
    """`cached`, with the first `count` of `new`'s `rows` at `length` and on. What falls past its end is dropped."""
    new, refs = jax.tree.leaves(new), jax.tree.map(jax.new_ref, cached)
    kernel = functools.partial(_append, cached=jax.tree.leaves(refs))
    launch(kernel, (*rows.shape, new[0].shape[1]), (new, rows, length, count), (), unsafe_no_auto_barriers=True)
    return jax.tree.map(jax.freeze, refs)


def _append(
    place: Sequence[Scalar], new: Sequence[Ref], rows: Ref, length: Ref, count: Ref, *, cached: Sequence[Ref]
) -> None:
    batch, index, head = place
    row, position = rows[batch, index], length[batch] + index

    @pl.when((index < count[batch]) & (position < cached[0].shape[2]))
    def _() -> None:
        vectors = [load_vector(source.at[batch, head, row]) for source in new]  # all under way before the first store
        for target, vector in zip(cached, vectors, strict=True):
            target[batch, head, position] = vector
