"""Inputs for attention, and attention written out in full to judge it by."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax.config import model
from tidar_jax.ops.attention import KeyRange, KeysValues, RangeMask, TreeMask


class Heads(NamedTuple):
    kv_heads: int
    group: int
    head_dim: int


class Inputs(NamedTuple):
    queries: jax.Array
    new: KeysValues
    past: KeysValues | None
    mask: TreeMask | RangeMask


MODELS = {
    name: Heads(config.kv_heads, config.heads // config.kv_heads, config.head_dim)
    for name, config in {"135M": model.SMOLLM2_135M, "1.5B": model.QWEN2_5_1_5B, "8B": model.QWEN3_8B}.items()
}


def dense(queries, new, past, mask):
    """In float32, with every score at once."""
    queries, new, past = jax.tree.map(lambda x: x.astype(jnp.float32), (queries, new, past))
    rows, keys = queries.shape[3], past.keys.shape[2] if past else 0
    if isinstance(mask, TreeMask):
        live = jnp.arange(keys) < mask.length[:, None]
        past = jax.tree.map(lambda x: jnp.where(live[:, None, :, None], x, 0), past)
        visible = [mask.visible, live[:, None].repeat(rows, 1)]
        if mask.window:
            for part, positions in enumerate([mask.positions[:, None], jnp.arange(keys)]):
                visible[part] &= mask.positions[..., None] - positions < mask.window
    else:
        visible = [mask.new.dense(rows), *([mask.past.dense(keys)] if past else [])]
    source = jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), new, past) if past else new
    scores = jnp.einsum("bhgrd,bhkd->bhgrk", queries, source.keys, precision="highest") / queries.shape[-1] ** 0.5
    weights = jax.nn.softmax(scores, where=jnp.concatenate(visible, -1)[:, None, None])
    return jnp.einsum("bhgrk,bhkd->bhgrd", weights, source.values, precision="highest")


def tree_inputs(heads, rows, lengths, capacity, dtype, causal=False, window=None):
    """The dead part of the cache is NaN."""
    random = np.random.default_rng(0)
    queries, new, cache = _arrays(random, heads, len(lengths), rows, capacity, dtype)
    dead = np.arange(capacity)[:, None] >= np.reshape(lengths, (-1, 1, 1, 1))
    cache = jax.tree.map(lambda x: np.where(dead, np.array(np.nan, x.dtype), x), cache)
    visible = [np.tri(rows, dtype=bool) if causal else _shuffled_tree(random, rows) for _ in lengths]
    mask = TreeMask(np.int32(lengths), np.array(visible))
    positions = mask.length[:, None] + mask.visible.sum(-1, dtype=np.int32) - 1
    return Inputs(queries, new, cache, mask.within(window, positions) if window else mask)


def range_inputs(heads, layout, batch, length, dtype):
    """Clean rows of packed documents, or the mask rows of tiled or sampled blocks, or any ranges at all."""
    random = np.random.default_rng(0)
    masks = [_ranges(random, layout, length, documents=1 + 2 * row) for row in range(batch)]
    mask = jax.tree.map(lambda *parts: np.int32(parts), *masks)
    queries, new, past = _arrays(random, heads, batch, mask.new.start.shape[1], length, dtype)
    return Inputs(queries, new, past if mask.past else None, mask)


def _arrays(random, heads, batch, rows, past, dtype):
    """Values lie between -1 and 1. Large queries sharpen the softmax, so that one wrong key is not averaged away."""

    def keys_values(count):
        shape = batch, heads.kv_heads, count, heads.head_dim
        return KeysValues(random.normal(size=shape), random.uniform(-1, 1, shape))

    queries = random.normal(scale=3, size=(batch, heads.kv_heads, heads.group, rows, heads.head_dim))
    return jax.tree.map(lambda x: x.astype(jnp.dtype(dtype)), (queries, keys_values(rows), keys_values(past)))


def _shuffled_tree(random, rows):
    """Each row sees itself and its ancestors. The rows are shuffled, so the matrix is not triangular."""
    visible = np.eye(rows, dtype=bool)
    for row in range(1, rows):
        visible[row] |= visible[random.integers(row)]
    order = random.permutation(rows)
    return visible[order][:, order]


def _ranges(random, layout, length, documents, size=5):
    row = np.arange(length)
    document_start = np.maximum.accumulate(np.where(np.isin(row, random.choice(length, documents - 1)), row, 0))
    if layout == "documents":
        return RangeMask(KeyRange(document_start, row + 1))
    if layout == "any":
        new = KeyRange(random.integers(0, row + 1), random.integers(row + 1, length + 1))
        return RangeMask(new, KeyRange(*random.integers(0, length + 1, (2, length))))
    if layout == "tiled":
        first = row // size * size
        return RangeMask(KeyRange(first, np.minimum(first + size, length)), KeyRange(document_start[first], first))
    row = row[: length // 2]
    start = random.permutation(length)[row // size]
    return RangeMask(KeyRange(row // size * size, row + 1), KeyRange(document_start[start], start))
