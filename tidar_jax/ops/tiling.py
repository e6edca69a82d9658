"""How the decode kernels divide their work, and join it again.

The query heads of a KV head are folded into rows. The keys form one sequence of tiles: the live tiles of the cache,
then the pass's own. A block takes one tile of queries through one *split*, an even share of that sequence.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int8, Shaped

from tidar_jax.config.errors import require
from tidar_jax.ops.attention import HIDDEN_SCORE, KeysValues, Mask, OnlineSoftmax, TreeMask, merge

MULTIPROCESSORS = 132  # an H100's; a card with fewer runs the blocks in waves
HEAD_DIMS = 64, 128
TILE = 64  # of queries and of keys alike


class TiledMask(NamedTuple):
    """A `TreeMask` for folded rows. `new_tiles` counts up to the last new tile that a query tile sees.

    Under a sliding window, a row sees the cache from its `start` on, and none sees a tile before `first_tile`.
    """

    length: Int[Array, " batch"]
    new_tiles: Int[Array, "batch query_tiles"]
    visible: Int8[Array, "batch padded_rows new_keys"]
    first_tile: Int[Array, " batch"] | None
    start: Int[Array, "batch padded_rows"] | None


def tile_mask(mask: TreeMask, group: int, capacity: int) -> TiledMask:
    """The same in every layer, so XLA builds it once a pass."""
    visible = pad_to(TILE, jnp.tile(mask.new_seen, (1, group, 1)), axes=(1, 2))
    batch, padded_rows, new_keys = visible.shape
    reach = jnp.where(visible, jnp.arange(new_keys, dtype=jnp.int32) // TILE + 1, 0)
    new_tiles = reach.reshape(batch, padded_rows // TILE, -1).max(-1)
    length, first_tile = jnp.minimum(mask.length, capacity).astype(jnp.int32), mask.earliest // TILE
    window = (None, None) if (start := mask.start) is None else (first_tile, folded(start, group))
    return TiledMask(length, new_tiles, visible.astype(jnp.int8), *window)


def folded(by_row: Int[Array, "batch rows"], group: int) -> Int[Array, "batch padded_rows"]:
    return pad_to(TILE, jnp.tile(by_row, (1, group)), axes=(1,))


def count_splits(mask: TiledMask, cache: KeysValues) -> int:
    """Enough to give each multiprocessor a block, unless a full cache has fewer tiles than that."""
    _, kv_heads, capacity, _ = cache.keys.shape
    most_key_tiles = (capacity + mask.visible.shape[2]) // TILE
    return min(-(-MULTIPROCESSORS // (mask.new_tiles.size * kv_heads)), most_key_tiles)


def merge_splits(
    outputs: Float[Array, "splits *rows head_dim"], log_totals: Float[Array, "splits *rows"]
) -> Float[Array, "*rows head_dim"]:
    """A single reduction, which is a single launch. A softmax over the splits takes up to four."""

    def join(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        # A finished output is a part whose denominator is one and whose max is its log-sum-exp.
        both = merge(*(OnlineSoftmax(output, jnp.float32(1), log_total) for output, log_total in (first, second)))
        return both.output(), both.running_max + jnp.log(both.denominator)

    splits = outputs.astype(jnp.float32), jnp.broadcast_to(log_totals[..., None], outputs.shape)
    merged, _ = jax.lax.reduce(splits, (jnp.float32(0), jnp.float32(HIDDEN_SCORE)), join, dimensions=(0,))
    return merged


def pad_to(multiple: int, array: Shaped[Array, "..."], axes: tuple[int, ...]) -> Shaped[Array, "..."]:
    return jnp.pad(array, [(0, -size % multiple if axis in axes else 0) for axis, size in enumerate(array.shape)])


# What the GPU kernels take. They address memory by these shapes, so a wrong one must not reach them.


def require_supported(queries: Array, new: KeysValues, past: KeysValues | None, mask: Mask) -> None:
    dtypes = sorted({array.dtype.name for array in jax.tree.leaves((queries, new, past))})
    require(
        dtypes in (["bfloat16"], ["float16"]),
        f"attention kernels need all inputs in bfloat16 or all in float16, not {' and '.join(dtypes)}",
    )
    require(queries.ndim == 5 and queries.size, f"attention kernels need non-empty queries, not {queries.shape}")
    batch, kv_heads, _, rows, head_dim = queries.shape
    require(head_dim in HEAD_DIMS, f"attention kernels need a head_dim of 64 or 128, not {head_dim}")

    def require_shape(name: str, arrays: object, *shape: int) -> None:
        for array in jax.tree.leaves(arrays):
            require(array.shape == shape, f"queries of {queries.shape} need {name} of {shape}, not {array.shape}")

    require_shape("new keys and values", new, batch, kv_heads, rows, head_dim)
    if past is not None:
        require_shape("past keys and values", past, batch, kv_heads, past.keys.shape[-2], head_dim)
    if isinstance(mask, TreeMask):
        require_shape("mask.length", mask.length, batch)
        require_shape("mask.visible", mask.visible, batch, rows, rows)
        require_shape("mask.positions", mask.positions, batch, rows)
    else:
        require_shape("key ranges", mask, batch, rows)
