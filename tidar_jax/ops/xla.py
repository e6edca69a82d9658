"""The model's operations in plain XLA: the reference for the CPU kernels, and the path for every other device.

A projection comes with the steps before and after it, so that a kernel can fuse them.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.ops.quantization import Matrix, Quantized

Elementwise = Literal["cos", "sin"]

_GROUP = 32


class Norm(struct.PyTreeNode):
    """RMSNorm."""

    scale: Float[Array, " width"]
    eps: float = struct.field(pytree_node=False)


class LoRA(struct.PyTreeNode):
    """Adds `scale * x @ down.T @ up.T` to the mask rows. `down` is None where its rows follow the weight's own."""

    down: Matrix | None
    up: Matrix
    is_mask: Bool[Array, " *rows"]
    scale: float = struct.field(pytree_node=False)


class Linear(struct.PyTreeNode):
    """Weights are [outputs, inputs], as in Hugging Face. Rows beyond `outputs` are a LoRA's first matrix."""

    outputs: int = struct.field(pytree_node=False)
    weight: Matrix
    bias: Float[Array, " outputs"] | None = None
    lora: LoRA | None = None


class Rotation(NamedTuple):
    """RoPE: coordinate i of a head turns with coordinate i + head_dim / 2."""

    cos: Float[Array, "batch rows half_head_dim"]
    sin: Float[Array, "batch rows half_head_dim"]
    query_scale: Float[Array, "batch rows"] | None = None

    def __call__(self, x: Float[Array, "batch heads rows head_dim"]) -> Float[Array, "batch heads rows head_dim"]:
        halves, cos, sin = x.reshape(*x.shape[:-1], 2, -1), self.cos[:, None, :, None], self.sin[:, None, :, None]
        return (halves * cos + halves[..., ::-1, :] * sin * jnp.float32([[-1], [1]])).reshape(x.shape)


class Residual(struct.PyTreeNode):
    """Adds a projection to the residual stream."""

    stream: Float[Array, "*rows width"]

    def __call__(self, y: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return self.stream + y


class Gate(struct.PyTreeNode):
    """SwiGLU: the first half of a projection gates the second."""

    def __call__(self, y: Float[Array, "*rows 2*width"]) -> Float[Array, "*rows width"]:
        gate, up = jnp.split(y, 2, axis=-1)
        return jax.nn.silu(gate) * up


class Heads(struct.PyTreeNode):
    """Splits a projection into queries, keys and values, each [batch, heads, rows, head_dim], ready for attention."""

    rotation: Rotation
    query_norm: Norm | None
    key_norm: Norm | None
    kv_heads: int = struct.field(pytree_node=False)

    def __call__(self, y: Float[Array, "batch rows outputs"]) -> tuple[Array, Array, Array]:
        heads = y.reshape(*y.shape[:2], -1, 2 * self.rotation.cos.shape[-1]).swapaxes(1, 2)
        queries, keys, values = jnp.split(heads, [heads.shape[1] - n * self.kv_heads for n in (2, 1)], axis=1)
        queries = self.rotation(normalize(queries, self.query_norm))
        if self.rotation.query_scale is not None:
            queries *= self.rotation.query_scale[:, None, :, None]
        return queries, self.rotation(normalize(keys, self.key_norm)), values


Finish = Residual | Gate | Heads


def project(
    x: Float[Array, "*rows inputs"], linear: Linear, dtype: str, norm: Norm | None = None, finish: Finish | None = None
) -> Any:
    """`finish(linear(norm(x)))`. Matmuls take their operands in `dtype`, and all else is float32."""
    x = normalize(x, norm)
    y, low = jnp.split(_matmul(x, linear.weight, dtype), [linear.outputs], -1)
    if linear.bias is not None:
        y += linear.bias
    if lora := linear.lora:
        low = low if lora.down is None else _matmul(x, lora.down, dtype)
        y += _matmul(jnp.where(lora.is_mask[..., None], lora.scale * low, 0), lora.up, dtype)
    return finish(y) if finish else y


def normalize(x: Float[Array, "*rows width"], norm: Norm | None) -> Float[Array, "*rows width"]:
    return unit_rms(x, norm.eps) * norm.scale if norm else x


def unit_rms(x: Float[Array, "*rows width"], eps: float = 1e-6) -> Float[Array, "*rows width"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def look_up(table: Matrix, tokens: Int[Array, " *rows"]) -> Float[Array, "*rows width"]:
    """Rows of an embedding, as float32."""
    if isinstance(table, Quantized):
        return table.values[tokens] * table.scale[tokens][..., None]
    return table[tokens].astype(jnp.float32)


def elementwise(function: Elementwise, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    return jax.lax.optimization_barrier(getattr(jnp, function)(x))  # or each layer that uses it computes it again


def inner(a: Float[Array, "*batch m width"], b: Float[Array, "*batch n width"]) -> Float[Array, "*batch m n"]:
    return jnp.einsum("...mw,...nw->...mn", a, b)


def top_k(logits: Float[Array, "*rows vocab"], k: int) -> Int[Array, "*rows k"]:
    """The best tokens, best first. They lie in the groups with the best maxima, so a GPU need not sort them all."""
    *rows, vocab = logits.shape
    if k == 1:  # the first maximum, by two plain reductions
        return jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(vocab), vocab - 1).min(-1, keepdims=True)

    def best(scores: Array) -> Array:
        # If a caller's slice merged with top_k's own, XLA would fall back to a sort on a CPU too.
        return jax.lax.optimization_barrier(jax.lax.top_k(scores, min(k, scores.shape[-1]))[1])

    padding = [(0, 0)] * len(rows) + [(0, -vocab % _GROUP)]
    padded = jnp.pad(jax.lax.stop_gradient(logits), padding, constant_values=-jnp.inf)
    groups = best(padded.reshape(*rows, -1, _GROUP).max(-1))
    tokens = (_GROUP * groups[..., None] + jnp.arange(_GROUP)).reshape(*rows, -1)
    return jnp.take_along_axis(tokens, best(jnp.take_along_axis(padded, tokens, -1)), -1)


def _matmul(x: Float[Array, "*rows inputs"], weight: Matrix, dtype: str) -> Float[Array, "*rows outputs"]:
    if isinstance(weight, Quantized):
        return _matmul(x, weight.values, dtype) * weight.scale
    rows, precision = x.reshape(-1, x.shape[-1]), jax.lax.Precision.HIGHEST if dtype == "float32" else None
    product = jnp.einsum(
        "ri,oi->ro", rows.astype(dtype), weight.astype(dtype), precision=precision, preferred_element_type="float32"
    )
    return product.reshape(*x.shape[:-1], -1)
