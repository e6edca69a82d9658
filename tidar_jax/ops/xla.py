"""The model's operations in plain XLA: the reference for our kernels, and the path for devices that have none.

A projection comes with the steps before and after it, so that a kernel can fuse them.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, Int8

from tidar_jax.config.model import Activation
from tidar_jax.ops.attention import KeysValues


class Quantized(struct.PyTreeNode):
    """A matrix in 8 bits, with a scale for each output. Activations keep their precision."""

    values: Int8[Array, "outputs inputs"]
    scale: Float[Array, " outputs"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def dense(self) -> Float[Array, "outputs inputs"]:
        return self.values * self.scale[:, None]


class InStack(struct.PyTreeNode):
    """A scanned layer's matrix, and where it lies. A kernel reads it there, which spares the scan a copy."""

    layer: Float[Array, "outputs inputs"]
    stack: Float[Array, "layers outputs inputs"]
    index: Int[Array, ""]


Matrix = Float[Array, "outputs inputs"] | Quantized


@jax.jit
def quantize(weight: Float[Array, "outputs inputs"]) -> Quantized:
    weight = weight.astype(jnp.float32)
    scale = jnp.abs(weight).max(-1) / 127
    return Quantized(jnp.round(weight / jnp.where(scale > 0, scale, 1)[:, None]).astype(jnp.int8), scale)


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
    """Adds a projection to the residual stream, perhaps after a `norm`, and perhaps multiplies the sum by `scale`."""

    stream: Float[Array, "*rows width"]
    norm: Norm | None = None
    scale: Float[Array, "1"] | None = None

    def __call__(self, y: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        total = self.stream + normalize(y, self.norm)
        return total if self.scale is None else total * self.scale


class Gate(struct.PyTreeNode):
    """SwiGLU or GeGLU: the first half of a projection gates the second, or else all of it gates `gated`."""

    activation: Activation = struct.field(pytree_node=False, default="silu")
    gated: Float[Array, "*rows width"] | None = None

    def logit(self, x: Any) -> Any:
        """Either activation is `x * sigmoid(logit(x))`."""
        return x if self.activation == "silu" else x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi)

    def __call__(self, y: Float[Array, "*rows outputs"]) -> Float[Array, "*rows width"]:
        gate, up = jnp.split(y, 2, axis=-1) if self.gated is None else (y, self.gated)
        return (jax.nn.silu if self.activation == "silu" else jax.nn.gelu)(gate) * up


class Cap(struct.PyTreeNode):
    """Keeps logits softly within `limit` of zero."""

    limit: float = struct.field(pytree_node=False)

    def __call__(self, y: Float[Array, " *logits"]) -> Float[Array, " *logits"]:
        return self.limit * jnp.tanh(y / self.limit)


class Heads(struct.PyTreeNode):
    """Splits a projection into queries, keys and values, each [batch, heads, rows, head_dim], ready for attention.

    With no `kv_heads`, keys and values are None. Values are normalised if there is a `value_eps`.
    """

    rotation: Rotation
    query_norm: Norm | None
    key_norm: Norm | None
    kv_heads: int = struct.field(pytree_node=False)
    value_eps: float | None = struct.field(pytree_node=False, default=None)
    values_from_keys: bool = struct.field(pytree_node=False, default=False)

    @property
    def head_dim(self) -> int:
        return 2 * self.rotation.cos.shape[-1]

    def query_heads(self, outputs: int) -> int:
        return outputs // self.head_dim - self.kv_heads * (1 if self.values_from_keys else 2)

    def __call__(self, y: Float[Array, "batch rows outputs"]) -> tuple[Array, Array | None, Array | None]:
        heads, count = y.reshape(*y.shape[:2], -1, self.head_dim).swapaxes(1, 2), self.query_heads(y.shape[-1])
        turned, values = jnp.split(heads, [count + self.kv_heads], axis=1)  # queries and keys share their launches
        values = turned[:, count:] if self.values_from_keys else values
        if norm := self.query_norm:
            is_query = jnp.arange(turned.shape[1])[:, None, None] < count
            turned = unit_rms(turned, norm.eps) * jnp.where(is_query, norm.scale, (self.key_norm or norm).scale)
        queries, keys = jnp.split(self.rotation(turned), [count], axis=1)
        if self.rotation.query_scale is not None:
            queries *= self.rotation.query_scale[:, None, :, None]
        if not self.kv_heads:
            return queries, None, None
        return queries, keys, values if self.value_eps is None else unit_rms(values, self.value_eps)


Finish = Residual | Gate | Cap | Heads


def matmul(x: Float[Array, "rows inputs"], weight: Matrix, dtype: str) -> Float[Array, "rows outputs"]:
    if isinstance(weight, Quantized):
        return matmul(x, weight.values, dtype) * weight.scale
    precision = jax.lax.Precision.HIGHEST if dtype == "float32" else None
    return jnp.einsum(
        "ri,oi->ro", x.astype(dtype), weight.astype(dtype), precision=precision, preferred_element_type="float32"
    )


def project(
    x: Float[Array, "*rows inputs"],
    linear: Linear,
    dtype: str,
    norm: Norm | None = None,
    finish: Finish | None = None,
    matmul: Callable[[Array, Matrix, str], Array] = matmul,
    may_divide_late: bool = True,
) -> Any:
    """`finish(linear(norm(x)))`. Matmuls take their operands in `dtype`, and all else is float32."""

    def times(x: Array, weight: Matrix) -> Array:
        return matmul(x.reshape(-1, x.shape[-1]), weight, dtype).reshape(*x.shape[:-1], -1)

    # With float32's range, a norm can divide after the matmul, which then need not wait for a launch of its own.
    divides_late = may_divide_late and dtype == "bfloat16"
    factor = inverse_rms(x, norm.eps) if norm and divides_late else 1
    x = x * norm.scale if norm and divides_late else normalize(x, norm)
    y, low = jnp.split(factor * times(x, linear.weight), [linear.outputs], -1)
    if linear.bias is not None:
        y += linear.bias
    if lora := linear.lora:
        low = low if lora.down is None else factor * times(x, lora.down)
        y += times(jnp.where(lora.is_mask[..., None], lora.scale * low, 0), lora.up)
    return finish(y) if finish else y


def keeping_products(project: Callable[..., Any]) -> Callable[..., Any]:
    """For its backward pass, `project` then keeps only its input and what went through `product`."""
    policy = jax.checkpoint_policies.save_only_these_names("product")
    return jax.checkpoint(project, prevent_cse=False, static_argnums=(2,), policy=policy)


def product(y: Float[Array, "rows outputs"]) -> Float[Array, "rows outputs"]:
    return checkpoint_name(y, "product")


def normalize(x: Float[Array, "*rows width"], norm: Norm | None) -> Float[Array, "*rows width"]:
    return unit_rms(x, norm.eps) * norm.scale if norm else x


def unit_rms(x: Float[Array, "*rows width"], eps: float = 1e-6) -> Float[Array, "*rows width"]:
    return x * inverse_rms(x, eps)


def inverse_rms(x: Float[Array, "*rows width"], eps: float) -> Float[Array, "*rows 1"]:
    return jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + eps)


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


def append(
    cached: tuple[KeysValues, ...],
    new: tuple[KeysValues, ...],
    rows: Int[Array, "batch path"],
    length: Int[Array, " batch"],
    count: Int[Array, " batch"],
) -> tuple[KeysValues, ...]:
    """`cached`, with `new`'s `rows` at `length` and on. Those after the first `count` are never read.

    Attention multiplies a cache's dead values by zero, so all must stay finite: the key of any other becomes NaN.
    """
    batch, heads = jnp.arange(len(rows))[:, None, None], jnp.arange(new[0].keys.shape[1])[:, None]
    places = length[:, None] + jnp.arange(rows.shape[1])

    @jax.jit  # traced once for all layers
    def write(cached: KeysValues, new: KeysValues) -> KeysValues:
        keys, values = (x[batch, heads, rows[:, None]] for x in (new.keys, new.values))
        kept = KeysValues(jnp.where(jnp.isfinite(values), keys, jnp.nan), jnp.where(jnp.isfinite(values), values, 0))
        # A scatter drops what falls past the end, where dynamic_update_slice would shift it back.
        return jax.tree.map(lambda old, x: old.at[batch, heads, places[:, None]].set(x, mode="drop"), cached, kept)

    return tuple(map(write, cached, new))
