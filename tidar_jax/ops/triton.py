"""Decode and prefill attention in Triton, for Ampere and Ada. `tiling.py` says how the work is divided."""

import math

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl
from jaxtyping import Array, Float

from tidar_jax.ops.attention import HIDDEN_SCORE, KeysValues, TreeMask
from tidar_jax.ops.tiling import TILE, count_splits, merge_splits, require_supported, tile_mask

STAGES = 2  # an L4's block has 99 KiB of shared memory

# A kernel can read only such globals.
_TILE, _HIDDEN_SCORE = tl.constexpr(TILE), tl.constexpr(HIDDEN_SCORE)
_LN_2, _MINUS_INFINITY = tl.constexpr(math.log(2)), tl.constexpr(-math.inf)


def attend_tree(
    queries: Float[Array, "batch kv_heads group rows head_dim"], new: KeysValues, cache: KeysValues, mask: TreeMask
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """`xla.attend_tree`, with the same float32 result."""
    require_supported(queries, new, cache, mask)
    (batch, kv_heads, group, rows, head_dim), capacity = queries.shape, cache.keys.shape[2]
    tiled = tile_mask(mask, group, capacity)
    splits = count_splits(tiled, cache)
    outputs, log_totals = jax_triton.triton_call(
        *(tiled.length if part is None else part for part in tiled),  # an absent part is never read
        queries,
        new.keys,
        new.values,
        cache.keys,
        cache.values,
        kernel=_attend_split,
        out_type=(
            jax.ShapeDtypeStruct((splits, *queries.shape), queries.dtype),
            jax.ShapeDtypeStruct((splits, *queries.shape[:-1]), jnp.float32),
        ),
        grid=(batch * kv_heads, tiled.new_tiles.shape[1], splits),
        name="attend_tree",
        num_stages=STAGES,
        has_window=mask.window > 0,
        kv_heads=kv_heads,
        folded_rows=group * rows,
        rows=rows,
        capacity=capacity,
        head_dim=head_dim,
        scale=math.log2(math.e) / math.sqrt(head_dim),
    )
    return merge_splits(outputs, log_totals)


@triton.jit
def _attend_split(
    lengths: tl.tensor,
    new_tiles: tl.tensor,
    visible: tl.tensor,
    first_tiles: tl.tensor,
    starts: tl.tensor,
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    cache_keys: tl.tensor,
    cache_values: tl.tensor,
    outputs: tl.tensor,
    log_totals: tl.tensor,
    has_window: tl.constexpr,
    kv_heads: tl.constexpr,
    folded_rows: tl.constexpr,
    rows: tl.constexpr,
    capacity: tl.constexpr,
    head_dim: tl.constexpr,
    scale: tl.constexpr,
) -> None:
    """One block: a tile of queries attends to one split of the key tiles. `head` counts through the whole batch."""
    head, query_tile, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    batch, within, dims = head // kv_heads, tl.arange(0, _TILE), tl.arange(0, head_dim)[None, :]
    row, mask_tile = query_tile * _TILE + within, batch * tl.num_programs(1) + query_tile
    is_real = row < folded_rows
    query = tl.load(queries + (head * folded_rows + row[:, None]) * head_dim + dims, is_real[:, None], 0.0)

    length = tl.load(lengths + batch)
    cache_tiles, first_tile, first_seen = tl.cdiv(length, _TILE), 0, 0
    if has_window:
        first_tile, first_seen = tl.load(first_tiles + batch), tl.load(starts + mask_tile * _TILE + within[:, None])
    key_tiles = cache_tiles + tl.load(new_tiles + mask_tile) - first_tile
    start = first_tile + key_tiles * split // tl.num_programs(2)
    stop = first_tile + key_tiles * (split + 1) // tl.num_programs(2)

    # As if one hidden key of value zero had been seen, so that an empty split does not divide by zero.
    weighted = tl.zeros((_TILE, head_dim), tl.float32)
    denominator, running_max = tl.full((_TILE,), 1, tl.float32), tl.full((_TILE,), _HIDDEN_SCORE, tl.float32)
    for tile in range(start, tl.minimum(stop, cache_tiles)):
        key = tile * _TILE + within
        places, live = (head * capacity + key[:, None]) * head_dim + dims, key < length
        keys, values = (
            tl.load(cache_keys + places, live[:, None], 0.0),
            tl.load(cache_values + places, live[:, None], 0.0),
        )
        weighted, denominator, running_max = _add_tile(
            weighted, denominator, running_max, query, keys, values, live[None, :] & (key[None, :] >= first_seen), scale
        )
    for tile in range(tl.maximum(start, cache_tiles), stop):
        key = (tile - cache_tiles) * _TILE + within
        places, live = (head * rows + key[:, None]) * head_dim + dims, key < rows
        keys, values = tl.load(new_keys + places, live[:, None], 0.0), tl.load(new_values + places, live[:, None], 0.0)
        seen = tl.load(visible + (mask_tile * _TILE + within[:, None]) * (tl.cdiv(rows, _TILE) * _TILE) + key[None, :])
        weighted, denominator, running_max = _add_tile(
            weighted, denominator, running_max, query, keys, values, seen != 0, scale
        )

    place = (split * tl.num_programs(0) + head) * folded_rows + row
    output = (weighted / denominator[:, None]).to(query.dtype)
    tl.store(outputs + place[:, None] * head_dim + dims, output, is_real[:, None])
    tl.store(log_totals + place, (running_max + tl.log2(denominator)) * _LN_2, is_real)


@triton.jit
def _add_tile(
    weighted: tl.tensor,
    denominator: tl.tensor,
    running_max: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    scale: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, with scores as exponents of 2."""
    scores = tl.where(seen, tl.dot(query, tl.trans(keys)) * scale, _MINUS_INFINITY)
    new_peak = tl.maximum(running_max, tl.max(scores, 1))
    decay, weights = tl.exp2(running_max - new_peak), tl.exp2(scores - new_peak[:, None])
    weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
    return weighted, denominator * decay + tl.sum(weights, 1), new_peak
