"""On the CPU kernels, a token's logits are the same bits however it was reached."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from tidar_jax.attention.masks import TreeMask
from tidar_jax.config.model import ModelConfig, RopeConfig
from tidar_jax.decoding.layout import Layout, unfold
from tidar_jax.decoding.state import Draft
from tidar_jax.model.cache import Cache
from tidar_jax.model.execution import Execution
from tidar_jax.model.packing import pack
from tidar_jax.model.transformer import CLEAN, Rows, Transformer

YARN = RopeConfig("yarn", factor=4.0, original_context=16, amplitude=1.1, query_growth=0.1)
SHAPES = {
    "bfloat16": ModelConfig(70, 192, 384, heads=6, kv_heads=2, head_dim=32),
    "int8": ModelConfig(70, 40, 56, heads=3, kv_heads=1, head_dim=12, rope=YARN, qkv_bias=True, qk_norm=True),
}
LENGTH, CAPACITY = 75, 96


@functools.partial(jax.jit, static_argnums=0)
def one_pass(model, params, cache, rows, visible, path, count):
    hidden, own = model.forward(params, rows, TreeMask(cache.length, visible), cache.layers)
    return cache.append(own, path, count), model.logits(params, hidden)


def plainly(model, params, text):
    cache, logits = Cache.empty(model, 1, CAPACITY), []
    for position, token in enumerate(text):
        rows = Rows(np.int32([[token]]), np.int32([[position]]))
        cache, new = one_pass(model, params, cache, rows, np.ones((1, 1, 1), bool), np.int32([[0]]), np.int32([1]))
        logits.append(np.asarray(new)[0, 0])
    return np.array(logits)


def random_pass(random, text, length, width):
    """A tree with the text's next tokens on one path, other tokens elsewhere, and masks after them."""
    nodes = random.integers(1, width + 1)
    path = [0, *np.sort(random.permutation(np.arange(1, nodes))[: min(random.integers(nodes), LENGTH - length - 1)])]
    tokens, parents = random.integers(70, size=width), random.integers(np.maximum(np.arange(width), 1))
    tokens[path], parents[path[1:]] = text[length : length + len(path)], path[:-1]
    is_node = np.arange(width) < nodes
    layout = Layout(
        np.where(is_node, np.arange(width), random.integers(nodes, size=width)),
        np.where(is_node, CLEAN, random.integers(tiny.K, size=width)),
    )
    draft = Draft(jnp.int32(tokens), jnp.int32(parents), None, None)
    return *jax.jit(unfold, static_argnums=3)(layout, draft, length, True), np.resize(path, width), len(path)


@pytest.mark.parametrize("dtype", SHAPES)
def test_any_trees_in_any_batch_give_plain_decodings_logits(dtype):
    plain = Transformer(SHAPES[dtype], dataclasses.replace(tiny.DRAFTER, head_width=0))
    model = plain.clone(execution=Execution("cpu", "bfloat16", "cpu"))
    params, random = pack(tiny.lively_params(plain), model.execution, dtype == "int8"), np.random.default_rng(0)
    texts = random.integers(70, size=(2, LENGTH))
    expected = np.array([plainly(model, params, text) for text in texts]).view(np.uint32)
    assert len(np.unique(expected)) > 0.99 * expected.size
    for batch, width in [(1, 7), (2, 19)]:
        for _ in range(5):
            cache = Cache.empty(model, batch, CAPACITY + width)
            while (lengths := np.array(cache.length)).max() < LENGTH:
                passes = [random_pass(random, *each, width) for each in zip(texts, lengths, strict=False)]
                rows, visible, paths, counts = jax.tree.map(lambda *parts: np.stack(parts), *passes)
                cache, logits = one_pass(model, params, cache, rows, visible, np.int32(paths), np.int32(counts))
                for index, (length, path, count) in enumerate(zip(lengths, paths, counts, strict=True)):
                    actual = np.asarray(logits)[index, path[:count]].view(np.uint32)
                    np.testing.assert_array_equal(actual, expected[index, length : length + count])
