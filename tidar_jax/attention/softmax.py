"""Softmax attention over a part of the keys, and the merge that joins such parts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tidar_jax.attention.masks import KeysValues

# Finite, so that a part in which a row sees nothing merges with weight zero instead of NaN.
HIDDEN_SCORE = -1e30


class Part(NamedTuple):
    """Attention before its division: `weighted / total`, with both scaled by exp(-peak)."""

    weighted: Float[Array, "*rows head_dim"]
    total: Float[Array, "*rows 1"]
    peak: Float[Array, "*rows 1"]

    def output(self) -> Float[Array, "*rows head_dim"]:
        return self.weighted / self.total


def attend_part(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    source: KeysValues,
    visible: Bool[Array, "batch #rows keys"],
) -> Part:
    """Scores are float32 whatever the inputs are, since float16 overflows."""
    batch, kv_heads, group, rows, head_dim = queries.shape
    precision = jax.lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    product = functools.partial(jnp.matmul, precision=precision, preferred_element_type=jnp.float32)
    # The heads of a group fold into rows, so each key is read once.
    folded = queries.reshape(batch, kv_heads, group * rows, head_dim)
    scores = product(folded, source.keys.mT)
    scores = jnp.where(visible[:, None, None], scores.reshape(*queries.shape[:-1], -1) * head_dim**-0.5, HIDDEN_SCORE)
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    weighted = product(weights.astype(source.values.dtype).reshape(*folded.shape[:-1], -1), source.values)
    return Part(weighted.reshape(queries.shape), weights.sum(-1, keepdims=True), peak)


def merge(first: Part, second: Part) -> Part:
    peak = jnp.maximum(first.peak, second.peak)
    a, b = jnp.exp(first.peak - peak), jnp.exp(second.peak - peak)
    return Part(a * first.weighted + b * second.weighted, a * first.total + b * second.total, peak)
