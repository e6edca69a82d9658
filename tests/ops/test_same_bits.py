"""On our kernels, for CPUs and for Hopper GPUs, a token's logits are the same bits however it was reached."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from tidar_jax.config.model import GEMMA4_E2B, ModelConfig, RopeConfig
from tidar_jax.decoding.methods import Layout
from tidar_jax.decoding.state import Cache, Draft
from tidar_jax.model.transformer import CLEAN, Rows, Transformer
from tidar_jax.model.weights import pack_layers
from tidar_jax.ops.attention import TreeMask
from tidar_jax.ops.device import Execution

YARN = RopeConfig("yarn", factor=4.0, original_context=16, amplitude=1.1, query_growth=0.1)
SHAPES = {
    "bfloat16": ModelConfig(70, 192, 384, heads=6, kv_heads=2, head_dim=32),
    "int8": ModelConfig(70, 40, 56, heads=3, kv_heads=1, head_dim=12, rope=YARN, qkv_bias=True, qk_norm=True),
}
# Its window is no multiple of a vector's lanes, and its sizes have no exact roots.
GEMMA = dataclasses.replace(
    GEMMA4_E2B,
    **{"vocab_size": 70, "width": 40, "mlp_width": 56, "layers": 4, "heads": 2, "head_dim": 24, "window": 21},
    **{"full_layers": (1, 3), "window_head_dim": 12, "shared_layers": 2, "shared_mlp_width": 112, "per_layer_width": 6},
    values_from_keys=True,
)
ON_A_CARD = [
    ModelConfig(80, 1024, 1536, heads=8, kv_heads=2, head_dim=128, rope=YARN, qk_norm=True),
    ModelConfig(80, 576, 384, heads=9, kv_heads=3, head_dim=64, qkv_bias=True, window=300, full_layers=(1,)),
]


@functools.partial(jax.jit, static_argnums=0)
def one_pass(model, params, cache, rows, visible, path, count):
    hidden, own = model.forward(params, rows, TreeMask(cache.length, visible, is_shallow=True), cache.layers)
    return cache.append(own, path, count), model.logits(params, hidden)


def plainly(model, params, text, capacity):
    cache, logits = Cache.empty(model, 1, capacity), []
    for position, token in enumerate(text):
        rows = Rows(np.int32([[token]]), np.int32([[position]]))
        cache, new = one_pass(model, params, cache, rows, np.ones((1, 1, 1), bool), np.int32([[0]]), np.int32([1]))
        logits.append(np.asarray(new)[0, 0])
    return np.array(logits)


def random_pass(random, text, length, width):
    """A tree with the text's next tokens on one path, other tokens elsewhere, and masks after them."""
    nodes = random.integers(1, width + 1)
    path = [
        0,
        *np.sort(random.permutation(np.arange(1, nodes))[: min(random.integers(nodes), len(text) - length - 1, 31)]),
    ]
    tokens, parents = random.integers(70, size=width), random.integers(np.maximum(np.arange(width), 1))
    tokens[path], parents[path[1:]] = text[length : length + len(path)], path[:-1]
    is_node = np.arange(width) < nodes
    layout = Layout(
        np.where(is_node, np.arange(width), random.integers(nodes, size=width)),
        np.where(is_node, CLEAN, random.integers(tiny.K, size=width)),
    )
    draft = Draft(jnp.int32(tokens), jnp.int32(parents), None, None)
    return *jax.jit(Layout.unfold, static_argnums=3)(layout, draft, length, True), np.resize(path, width), len(path)


@pytest.mark.parametrize("dtype", SHAPES)
def test_any_trees_in_any_batch_give_plain_decodings_logits(dtype):
    execution = Execution("cpu", "bfloat16", "cpu")
    assert_same_bits(SHAPES[dtype], execution, dtype == "int8", 75, [(1, 7, 103), (2, 19, 115)])


@pytest.mark.slow
def test_with_windows_shared_keys_and_capped_logits_too():
    assert_same_bits(GEMMA, Execution("cpu", "bfloat16", "cpu"), False, 75, [(1, 7, 103), (2, 19, 115)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ON_A_CARD, ids=["head_dim 128", "head_dim 64"])
def test_on_a_hopper_card_too(shape):
    assert_same_bits(shape, Execution("gpu", "bfloat16", "hopper"), False, 1200, [(1, 64, 2048), (2, 35, 1280)])


def assert_same_bits(shape, execution, int8, text_length, batches_widths_capacities):
    plain = Transformer(shape, dataclasses.replace(tiny.DRAFTER, head_width=0))
    model, random = plain.clone(execution=execution), np.random.default_rng(0)
    params, texts = pack_layers(tiny.lively_params(plain), execution, int8), random.integers(70, size=(2, text_length))
    expected = np.array([plainly(model, params, text, -(-text_length // 64) * 64) for text in texts]).view(np.uint32)
    assert len(np.unique(expected)) > 0.99 * expected.size
    for batch, width, capacity in batches_widths_capacities:
        for _ in range(5):
            cache = Cache.empty(model, batch, capacity)
            while (lengths := np.array(cache.length)).max() < text_length:
                passes = [random_pass(random, *each, width) for each in zip(texts, lengths, strict=False)]
                rows, visible, paths, counts = jax.tree.map(lambda *parts: np.stack(parts), *passes)
                cache, logits = one_pass(model, params, cache, rows, visible, np.int32(paths), np.int32(counts))
                for index, (length, path, count) in enumerate(zip(lengths, paths, counts, strict=True)):
                    actual = np.asarray(logits)[index, path[:count]].view(np.uint32)
                    np.testing.assert_array_equal(actual, expected[index, length : length + count])
