"""Attention for prefill, and for drafts too deep for `decoding.py`. `ops/tiling.py` says how the work is divided."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from tidar_jax.ops.attention import KeysValues, TreeMask
from tidar_jax.ops.mosaic import tiles
from tidar_jax.ops.mosaic.tiles import Ref, Scalar, Softmax, Tile, launch, span
from tidar_jax.ops.tiling import TILE, count_splits, merge_splits, pad_to, tile_mask

STAGES = 3  # 96 KiB at head_dim 128, so two blocks share an SM and one's softmax hides the other's wgmma.


def attend_tree(
    queries: Float[Array, "batch kv_heads group rows head_dim"], new: KeysValues, cache: KeysValues, mask: TreeMask
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """`xla.attend_tree`, with the same float32 result."""
    (batch, kv_heads, group, rows, head_dim), capacity = queries.shape, cache.keys.shape[2]
    folded = queries.reshape(batch, kv_heads, group * rows, head_dim)
    # One array, so that padding all three costs one launch.
    packed = jnp.concatenate([pad_to(TILE, x, axes=(2,)) for x in (folded, new.keys, new.values)], axis=2)
    tiled = tile_mask(mask, group, capacity)

    splits, padded_rows = count_splits(tiled, cache), tiled.visible.shape[1]
    outputs, log_totals = launch(
        functools.partial(_attend_split),
        (batch * kv_heads, padded_rows // TILE, splits),
        (tiled, packed, cache),
        (
            jax.ShapeDtypeStruct((splits, batch, kv_heads, padded_rows, head_dim), queries.dtype),
            jax.ShapeDtypeStruct((splits, batch, kv_heads, padded_rows), jnp.float32),
        ),
    )
    return merge_splits(outputs[:, :, :, : group * rows], log_totals[:, :, :, : group * rows]).reshape(queries.shape)


def _attend_split(
    place: Sequence[Scalar],
    mask: Any,
    packed: Float[Ref, "batch kv_heads padded_rows+2*own_keys head_dim"],
    cache: Any,
    outputs: Float[Ref, "splits batch kv_heads padded_rows head_dim"],
    log_totals: Float[Ref, "splits batch kv_heads padded_rows"],
) -> None:
    """One block, which is one warpgroup: a tile of queries attends to one split of the key tiles."""
    (splits, _, kv_heads, _, head_dim), (_, query_tile, split) = outputs.shape, place
    batch, head, rows = lax.div(place[0], kv_heads), lax.rem(place[0], kv_heads), span(query_tile)
    keys_at, values_at = mask.visible.shape[1] // TILE, sum(mask.visible.shape[1:]) // TILE  # in `packed`

    def run(staged_keys: Ref, staged_values: Ref, arrived: Ref) -> None:
        length, first_tile = mask.length[batch], 0 if mask.start is None else mask.first_tile[batch]
        full_tiles, cache_tiles = lax.div(length, TILE), lax.div(length + TILE - 1, TILE)
        key_tiles = cache_tiles + mask.new_tiles[batch, query_tile] - first_tile
        start, stop = (first_tile + lax.div(key_tiles * edge, splits) for edge in (split, split + 1))

        def fetch(tile: Scalar) -> None:
            stage = lax.rem(tile, STAGES)

            def copy(source: Ref, index: Scalar, staged: Ref) -> None:
                plgpu.copy_gmem_to_smem(source.at[batch, head, span(index)], staged.at[stage], arrived.at[stage])

            @pl.when((tile < stop) & (tile < cache_tiles))
            def _from_cache() -> None:
                copy(cache.keys, tile, staged_keys)
                copy(cache.values, tile, staged_values)

            @pl.when((tile < stop) & (tile >= cache_tiles))
            def _from_own() -> None:
                copy(packed, keys_at + tile - cache_tiles, staged_keys)
                copy(packed, values_at + tile - cache_tiles, staged_values)

        for ahead in range(STAGES):
            fetch(start + ahead)
        queries = tiles.load(packed.at[batch, head, rows], tiles.MATRIX)

        def hide_old_keys(tile: Scalar, products: Tile) -> Tile:
            if mask.start is None:
                return products
            return jnp.where(tiles.keys_of(tile) >= tiles.bound(mask.start.at[batch, rows]), products, -jnp.inf)

        def hide_dead_keys(tile: Scalar, products: Tile) -> Tile:
            tiles.clear_from(length - tile * TILE, staged_values.at[lax.rem(tile, STAGES)])
            return jnp.where(tiles.keys_of(tile) < length, hide_old_keys(tile, products), -jnp.inf)

        def hide_unseen_rows(tile: Scalar, products: Tile) -> Tile:
            seen = tiles.load(mask.visible.at[batch, rows, span(tile - cache_tiles)], tiles.MATRIX)
            return jnp.where(seen != 0, products, -jnp.inf)

        def add_tile(hide: Callable[[Scalar, Tile], Tile], tile: Scalar, so_far: Softmax) -> Softmax:
            stage = lax.rem(tile, STAGES)
            plgpu.barrier_wait(arrived.at[stage])
            (products,) = tiles.row_products((queries, staged_keys.at[stage]))
            so_far = so_far.add(hide(tile, products), staged_values.at[stage])
            # Both wgmmas have finished, and a copy first waits for all four warps: the stage is free.
            fetch(tile + STAGES)
            return so_far

        softmax = Softmax.empty(head_dim)
        for hide, first, last in (
            (hide_old_keys, start, jnp.minimum(stop, full_tiles)),
            (hide_dead_keys, jnp.maximum(start, full_tiles), jnp.minimum(stop, cache_tiles)),
            (hide_unseen_rows, jnp.maximum(start, cache_tiles), stop),
        ):
            softmax = lax.fori_loop(first, last, functools.partial(add_tile, hide), softmax)

        log_totals[split, batch, head, rows] = softmax.log2_total() * math.log(2)
        # Every copy that was started has been awaited, so the output can leave through a stage.
        tiles.store(softmax.output(), staged_keys.at[0], outputs.at[split, batch, head, rows])

    stages = tiles.shared((STAGES, TILE, head_dim), packed.dtype)
    pl.run_scoped(run, stages, stages, plgpu.Barrier(num_arrivals=2, num_barriers=STAGES))
