"""Attention: who sees whom, and the XLA reference for every kernel.

A pass's rows attend to two sets of keys: the *past* ones, left by earlier passes, and the pass's *new* ones.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

RECENT = 32  # a row's last keys, among which lie all those of a shallow tree


class KeysValues(struct.PyTreeNode):
    """One layer's keys, already rotated, and values."""

    keys: Float[Array, "batch kv_heads keys head_dim"]
    values: Float[Array, "batch kv_heads keys head_dim"]


class TreeMask(struct.PyTreeNode):
    """Decoding and prefill: every row sees the live part of the cache, and the rows `visible` names.

    Every row must see at least one row, normally itself. If `is_shallow`, only its last `RECENT` rows need count.
    With a sliding `window`, a row sees no key that is as many `positions` before it, or more.
    """

    length: Int[Array, " batch"]
    visible: Bool[Array, "batch rows rows"]
    is_shallow: bool = struct.field(pytree_node=False, default=False)
    window: int = struct.field(pytree_node=False, default=0)
    positions: Int[Array, "batch rows"] | None = None

    def within(self, window: int, positions: Int[Array, "batch rows"]) -> Self:
        return self.replace(window=window, positions=positions)

    @property
    def start(self) -> Int[Array, "batch rows"] | None:
        """The first position in each row's window, if there is one."""
        return None if self.positions is None else jnp.maximum(self.positions + 1 - self.window, 0)

    @property
    def earliest(self) -> Int[Array, " batch"]:
        """No row sees a cached key before this one."""
        return jnp.maximum(self.length + 1 - self.window, 0) if self.window else jnp.zeros_like(self.length)

    @property
    def new_seen(self) -> Bool[Array, "batch rows rows"]:
        """`visible`, less what the window hides."""
        if self.positions is None:
            return self.visible
        return self.visible & (self.positions[..., None] - self.positions[:, None] < self.window)


class KeyRange(struct.PyTreeNode):
    """Each row sees the keys from `start` up to, but not including, `stop`."""

    start: Int[Array, "batch rows"]
    stop: Int[Array, "batch rows"]

    def dense(self, keys: int) -> Bool[Array, "batch rows keys"]:
        index = jnp.arange(keys)
        return (self.start[..., None] <= index) & (index < self.stop[..., None])


class RangeMask(struct.PyTreeNode):
    """Training: a clean row sees its document so far; a mask row sees its block, and clean keys before it."""

    new: KeyRange
    past: KeyRange | None = None

    def within(self, window: int, positions: Int[Array, "batch rows"]) -> "RangeMask":
        """Under a sliding window. A row's new keys have consecutive positions, and its past ones start at zero."""
        new = KeyRange(jnp.maximum(self.new.start, jnp.arange(positions.shape[1]) + 1 - window), self.new.stop)
        if (past := self.past) is not None:
            past = KeyRange(jnp.clip(past.start + positions + 1 - window, past.start, past.stop), past.stop)
        return RangeMask(new, past)


Mask = TreeMask | RangeMask


# Softmax attention over a part of the keys, and the merge that joins such parts.


# Finite, so that a part in which a row sees nothing merges with weight zero instead of NaN.
HIDDEN_SCORE = -1e30


class OnlineSoftmax(NamedTuple):
    """Attention before its division: `weighted / denominator`, with both scaled by exp(-running_max)."""

    weighted: Float[Array, "*rows head_dim"]
    denominator: Float[Array, "*rows 1"]
    running_max: Float[Array, "*rows 1"]

    def output(self) -> Float[Array, "*rows head_dim"]:
        return self.weighted / self.denominator


def attend_part(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    source: KeysValues,
    visible: Bool[Array, "batch #rows keys"],
    blocks: int = 1,
) -> OnlineSoftmax:
    """Scores are float32 whatever the inputs are, since float16 overflows.

    Equal `blocks` of the keys each get a softmax of their own, which on a GPU takes fewer launches than a long one.
    """
    batch, kv_heads, group, rows, head_dim = queries.shape
    precision = jax.lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    # The heads of a group fold into rows, so each key is read once.
    scores = product("bhqd,bhkd->bhqk", queries.reshape(batch, kv_heads, group * rows, head_dim), source.keys)
    scores = jnp.where(visible[:, None, None], scores.reshape(*queries.shape[:-1], -1) * head_dim**-0.5, HIDDEN_SCORE)
    scores = scores.reshape(batch, kv_heads, group * rows, blocks, -1).swapaxes(2, 3)
    maxima = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights, values = jnp.exp(scores - maxima), source.values.reshape(batch, kv_heads, blocks, -1, head_dim)
    weighted = product("bhnqk,bhnkd->bhnqd", weights.astype(values.dtype), values)
    part = merge_along(OnlineSoftmax(weighted, weights.sum(-1, keepdims=True), maxima), axis=2)
    return jax.tree.map(lambda x: x.reshape(*queries.shape[:-1], -1), part)


def merge(first: OnlineSoftmax, second: OnlineSoftmax) -> OnlineSoftmax:
    running_max = jnp.maximum(first.running_max, second.running_max)
    a, b = jnp.exp(first.running_max - running_max), jnp.exp(second.running_max - running_max)
    return OnlineSoftmax(
        a * first.weighted + b * second.weighted, a * first.denominator + b * second.denominator, running_max
    )


def merge_along(parts: OnlineSoftmax, axis: int) -> OnlineSoftmax:
    if (count := parts.running_max.shape[axis]) == 1:
        return OnlineSoftmax(*(x.squeeze(axis) for x in parts))
    running_max = functools.reduce(
        jnp.maximum, jnp.split(parts.running_max, count, axis)
    )  # a reduction would be one more launch
    weights = jnp.exp(parts.running_max - running_max)
    return OnlineSoftmax(
        (weights * parts.weighted).sum(axis), (weights * parts.denominator).sum(axis), running_max.squeeze(axis)
    )


# The reference, which is also the path for devices that have no kernel.


QUERY_TILE = 512
CACHE_BLOCK = 1024


def attend_tree(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    new: KeysValues,
    cache: KeysValues,
    mask: TreeMask,
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """Reads the whole cache or a whole window of it, live or not, so its values must be finite."""
    capacity, start = cache.keys.shape[2], mask.start
    index = jnp.arange(capacity)[None]
    if 0 < mask.window < capacity:
        first = jnp.minimum(mask.earliest, capacity - mask.window)
        in_window = jax.vmap(lambda x, first: jax.lax.dynamic_slice_in_dim(x, first, mask.window, 1))
        cache, index = jax.tree.map(lambda x: in_window(x, first), cache), first[:, None] + index[:, : mask.window]
    live, keys = (index < mask.length[:, None])[:, None], index.shape[1]
    seen = live if start is None else live & (index[:, None] >= start[..., None])
    cached = attend_part(queries, cache, seen, blocks=math.gcd(keys // CACHE_BLOCK or 1, keys))
    return merge(attend_part(queries, new, mask.new_seen), cached).output()


def attend_ranges(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    new: KeysValues,
    past: KeysValues | None,
    mask: RangeMask,
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """Differentiable. Holds the scores of one tile of queries at a time, in the backward pass too."""

    def attend_tile(queries: Array, mask: RangeMask) -> Array:
        part = attend_part(queries, new, mask.new.dense(new.keys.shape[2]))
        if past is not None and mask.past is not None:
            part = merge(part, attend_part(queries, past, mask.past.dense(past.keys.shape[2])))
        return part.output()

    rows = queries.shape[3]
    if rows <= QUERY_TILE:
        return attend_tile(queries, mask)

    def attend_row(row: tuple[Array, RangeMask]) -> Array:
        query, row_mask = row
        return attend_tile(query[:, :, :, None], jax.tree.map(lambda x: x[:, None], row_mask))[:, :, :, 0]

    by_row = jnp.moveaxis(queries, 3, 0), jax.tree.map(jnp.transpose, mask)
    return jnp.moveaxis(jax.lax.map(jax.checkpoint(attend_row), by_row, batch_size=QUERY_TILE), 0, 3)


# Training attention for a CPU: a loop over only those pairs of tiles in which some row sees some key.


TILE = 256


class _Schedule(NamedTuple):
    """What each tile of rows sees of each tile of keys, counted from that tile's start."""

    start: Int[Array, "row_tiles key_tiles batch tile"]
    stop: Int[Array, "row_tiles key_tiles batch tile"]

    def fold(self, add_pair: Callable[[Array, Array, Bool[Array, "batch tile tile"], Any], Any], first: Any) -> Any:
        is_live = (self.start < self.stop).any((2, 3))
        pairs = jnp.argwhere(is_live, size=is_live.size)

        def add(index: Array, so_far: Any) -> Any:
            row, key = pairs[index]
            return add_pair(row, key, KeyRange(self.start[row, key], self.stop[row, key]).dense(TILE), so_far)

        return jax.lax.fori_loop(0, is_live.sum(), add, first)


def attend_ranges_in_tiles(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    new: KeysValues,
    past: KeysValues | None,
    mask: RangeMask,
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    sources, schedules = [], []
    for source, seen in ((new, mask.new), (past, mask.past)):
        if source is not None and seen is not None:
            sources.append(jax.tree.map(functools.partial(_tiles, axis=2), source))
            starts = TILE * jnp.arange(len(sources[-1].keys))[:, None, None]
            schedules.append(
                _Schedule(*((_tiles(x, 1)[:, None] - starts).clip(0, TILE) for x in (seen.start, seen.stop)))
            )
    source = jax.tree.map(lambda *parts: jnp.concatenate(parts), *sources)
    schedule = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *schedules)
    output = jnp.moveaxis(_attend(_tiles(queries, 3), source, schedule), 0, 3)
    return output.reshape(*queries.shape[:3], -1, queries.shape[4])[:, :, :, : queries.shape[3]]


def _tiles(x: Array, axis: int) -> Array:
    """Cut along `axis`, with the tiles along a new first axis."""
    x = jnp.pad(x, [(0, -size % TILE * (index == axis)) for index, size in enumerate(x.shape)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, TILE, *x.shape[axis + 1 :]), axis, 0)


def _at(tiles: Any, index: Array) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), tiles)


def _put(tiles: Any, index: Array, tile: Any) -> Any:
    return jax.tree.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, index, 0), tiles, tile)


@jax.custom_vjp
def _attend(queries: Array, source: KeysValues, schedule: _Schedule) -> Array:
    return _forward(queries, source, schedule)[0]


def _forward(queries: Array, source: KeysValues, schedule: _Schedule) -> tuple[Array, Any]:
    def add_pair(row: Array, key: Array, visible: Array, parts: OnlineSoftmax) -> OnlineSoftmax:
        return _put(parts, row, merge(_at(parts, row), attend_part(_at(queries, row), _at(source, key), visible)))

    column = jnp.ones((*queries.shape[:-1], 1))
    parts = schedule.fold(add_pair, OnlineSoftmax(jnp.zeros(queries.shape), column, HIDDEN_SCORE * column))
    output = parts.output()
    return output, (queries, source, schedule, output, parts.running_max + jnp.log(parts.denominator))


def _backward(saved: Any, wanted: Array) -> tuple[Array, KeysValues, None]:
    """Scores are [keys, rows] here, and the queries' gradient is transposed, so that no matmul transposes them."""
    queries, source, schedule, output, log_total = saved
    tiles, batch, kv_heads, group, _, head_dim = queries.shape
    scale, folded = head_dim**-0.5, (tiles, batch, kv_heads, group * TILE, -1)
    by_row = [x.reshape(folded) for x in (queries * scale, wanted, log_total, (wanted * output).sum(-1))]
    keys_across = source.keys.mT

    def add_pair(row: Array, key: Array, visible: Array, sums: tuple[Array, KeysValues]) -> tuple[Array, KeysValues]:
        (scaled, d_output, log_total, mean), seen = _at(by_row, row), _at(source, key)
        weights = jnp.where(jnp.tile(visible.mT, group)[:, None], jnp.exp(seen.keys @ scaled.mT - log_total.mT), 0)
        d_scores = weights * (seen.values @ d_output.mT - mean.mT)
        d_seen = jax.tree.map(jnp.add, _at(sums[1], key), KeysValues(d_scores @ scaled, weights @ d_output))
        return _put(sums[0], row, _at(sums[0], row) + _at(keys_across, key) @ d_scores), _put(sums[1], key, d_seen)

    d_scaled, d_source = schedule.fold(add_pair, jax.tree.map(jnp.zeros_like, (by_row[0].mT, source)))
    return (d_scaled.mT * scale).reshape(queries.shape), d_source, None


_attend.defvjp(_forward, _backward)
