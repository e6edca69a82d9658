"""The XLA paths against attention written out in full."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tidar_jax.attention import xla
from tidar_jax.attention.masks import KeyRange, KeysValues, RangeMask, TreeMask


def dense(queries, own, context, visible):
    keys, values = jax.tree.leaves(jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), context, own))
    scores = jnp.einsum("bhgrd,bhkd->bhgrk", queries, keys) / queries.shape[-1] ** 0.5
    return jnp.einsum("bhgrk,bhkd->bhgrd", jax.nn.softmax(scores, where=visible[:, None, None]), values)


def inputs(generator, rows, context):
    def normal(*shape):
        return np.float32(generator.standard_normal(shape))

    own, cached = (KeysValues(normal(3, 2, keys, 8), normal(3, 2, keys, 8)) for keys in (rows, context))
    return normal(3, 2, 3, rows, 8), own, cached


@pytest.mark.parametrize("tile", [None, 16])
def test_tree_attention_ignores_the_dead_cache(tile):
    generator = np.random.default_rng(0)
    queries, own, cache = inputs(generator, 5, 64)
    mask = TreeMask(np.array([0, 17, 48]), (generator.random((3, 5, 5)) < 0.5) | np.eye(5, dtype=bool))
    live = np.arange(64) < mask.length[:, None]
    expected = dense(queries, own, cache, np.concatenate([live[:, None].repeat(5, 1), mask.visible], -1))
    poisoned = jax.tree.map(lambda x: np.where(live[:, None, :, None], x, np.nan), cache)
    actual = jax.jit(xla.attend_tree, static_argnums=4)(queries, own, poisoned, mask, tile)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("tile", [4, 512])
def test_range_attention_and_its_gradients(monkeypatch, tile):
    monkeypatch.setattr(xla, "QUERY_TILE", tile)
    generator = np.random.default_rng(0)
    arrays, row = inputs(generator, 11, 7), np.tile(np.arange(11), (3, 1))
    stop = generator.integers(0, 8, (3, 11))
    mask = RangeMask(KeyRange(generator.integers(0, row + 1), row + 1), KeyRange(generator.integers(0, stop + 1), stop))
    visible = np.concatenate([mask.context.dense(7), mask.own.dense(11)], -1)

    def with_gradients(attend, how):
        return jax.jit(jax.value_and_grad(lambda arrays: jnp.sin(attend(*arrays, how)).sum()))(arrays)

    actual, expected = with_gradients(xla.attend_ranges, mask), with_gradients(dense, visible)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-5), actual, expected)
