"""Attention alone, in JAX."""

import functools
import itertools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from benchmarks.gpu_stages.bench import Bench, allow_triton_3_6, require_close, sees
from tidar_jax.ops.attention import KeyRange, KeysValues, RangeMask, TreeMask
from tidar_jax.ops.device import attend


def decoding(bench: Bench) -> None:
    """Microseconds a layer. Each layer has a cache of its own, twice as long as its live part, which may fit L2."""
    bench.start_jax()
    allow_triton_3_6()
    layers = bench.size(16, 2)
    sizes = bench.size([(1, 1024), (64, 1024), (272, 1024), (1, 16384), (64, 16384)], [(4, 32)])
    for model, (rows, context) in itertools.product(bench.size(["1.5B", "8B"], ["8B"]), sizes):
        shape, normal = bench.shape(model), _normals(bench)
        queries = normal(1, shape.kv_heads, shape.heads // shape.kv_heads, rows, shape.head_dim)
        own, *caches = (
            KeysValues(*(normal(1, shape.kv_heads, keys, shape.head_dim) for _ in range(2)))
            for keys in [rows] + [2 * context] * layers
        )
        mask = TreeMask(jnp.array([context]), jnp.tri(rows, dtype=bool)[None], is_shallow=True)
        for kernel in bench.size(["xla", "mosaic", *["triton"] * bool(find_spec("jax_triton"))], ["xla"]):
            with bench.case(model=model, rows=rows, context=context, attention=kernel) as figures:
                run = functools.partial(_through_layers, kernel, queries, own, caches, mask)
                figures["microseconds"] = 1e3 * bench.milliseconds(run, jax.block_until_ready, calls=50) / layers


@functools.partial(jax.jit, static_argnums=0)
def _through_layers(kernel: Any, queries: Array, own: KeysValues, caches: list[KeysValues], mask: TreeMask) -> Array:
    traced_once = jax.jit(functools.partial(attend, kernel, jax.default_backend()))
    for cache in caches:
        queries = traced_once(queries, own, cache, mask).astype(queries.dtype)
    return queries


def training(bench: Bench) -> None:
    """Forward and backward under the paper's mask. Every backend starts and ends with [batch, 2S, heads, head_dim]."""
    bench.start_jax()
    shape, problem, normal = bench.shape("1.5B"), bench.training_attention, _normals(bench)
    batch, length, block_size = problem.values()
    heads = shape.heads, shape.heads, shape.kv_heads, shape.kv_heads
    d_output, *inputs = (normal(batch, 2 * length, count, shape.head_dim) for count in heads)
    index = jnp.arange(2 * length)
    dense_mask = sees(index[:, None], index, length, block_size)[None, None]

    def dense(*inputs: Array, mask: Array) -> Array:
        return jax.nn.dot_product_attention(*inputs, mask=mask, implementation=bench.size("cudnn", "xla"))

    row = jnp.broadcast_to(index[:length], (batch, length))
    first = row // block_size * block_size
    masks = (
        RangeMask(KeyRange(0 * row, row + 1)),
        RangeMask(KeyRange(first, first + block_size), KeyRange(0 * row, first)),
    )
    backends = {
        name: (functools.partial(_in_two_passes, name), masks) for name in bench.size(["xla", "mosaic"], ["xla"])
    }
    reference = None
    for name, (attention, mask) in (backends | {"cudnn with a dense mask": (dense, dense_mask)}).items():
        with bench.case(**problem, attention=name) as figures:
            run = functools.partial(_with_gradients, attention, inputs, mask, d_output)
            results = [np.float32(x) for x in run()]
            reference = reference or results
            figures["difference"] = max(map(require_close, results, reference))
            figures["milliseconds"] = bench.milliseconds(run, jax.block_until_ready)


def _in_two_passes(kernel: Any, *inputs: Array, mask: tuple[RangeMask, RangeMask]) -> Array:
    """As the trainer attends: the clean rows, and then the masks with those for a context."""
    queries, keys, values = (jnp.split(x.swapaxes(1, 2), 2, axis=2) for x in inputs)
    clean, masked = map(KeysValues, keys, values)
    batch, kv_heads, length, head_dim = clean.keys.shape
    outputs = [
        attend(kernel, jax.default_backend(), half.reshape(batch, kv_heads, -1, length, head_dim), *rest)
        for half, *rest in zip(queries, (clean, masked), (None, clean), mask, strict=True)
    ]
    return jnp.concatenate(outputs, 3).reshape(batch, -1, 2 * length, head_dim).swapaxes(1, 2).astype(inputs[0].dtype)


@functools.partial(jax.jit, static_argnums=0)
def _with_gradients(attention: Callable[..., Array], inputs: list[Array], mask: Any, d_output: Array) -> list[Array]:
    output, backward = jax.vjp(functools.partial(attention, mask=mask), *inputs)
    return [output, *backward(d_output)]


def _normals(bench: Bench) -> Callable[..., Array]:
    seeds = itertools.count()
    return lambda *shape: jax.random.normal(jax.random.key(next(seeds)), shape, bench.dtype)
