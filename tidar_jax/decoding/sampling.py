"""The one acceptance rule: the token at position t is `argmax(processed logits + gumbel(seed, t))`.

The noise depends on nothing but the seed, the position and the token, so every layout chooses the tokens
that plain decoding chooses. Drafts are ranked with the same noise, and accepted on equality.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.ops import xla

Seed = UInt32[Array, "2"]


class Sampling(NamedTuple):
    """Settings held as data, so that changing them compiles nothing."""

    temperature: Float[Array, ""]
    top_k: Float[Array, ""]
    top_p: Float[Array, ""]
    min_p: Float[Array, ""]
    repetition_penalty: Float[Array, ""]
    beta: Float[Array, ""]

    @classmethod
    def create(cls, config: GenerationConfig) -> Self:
        return cls(*(jnp.asarray(np.float32(getattr(config, name))) for name in cls._fields))


def choose_token(
    logits: Float[Array, " vocab"],
    seen: Bool[Array, " vocab"],
    sampling: Sampling,
    seed: Seed,
    position: Array,
    ops: Any = xla,
) -> Int[Array, ""]:
    def sampled(logits: Array) -> Array:
        return restrict(logits, sampling) + gumbel(seed, position, jnp.arange(len(logits)))

    penalized = penalize(logits, seen, sampling)
    return ops.top_k(jax.lax.cond(sampling.temperature > 0, sampled, lambda logits: logits, penalized), 1)[0]


def penalize(logits: Float[Array, "*rows vocab"], seen: Bool[Array, " vocab"], sampling: Sampling) -> Array:
    penalty = sampling.repetition_penalty
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def restrict(logits: Float[Array, " vocab"], sampling: Sampling) -> Float[Array, " vocab"]:
    """Temperature, top-k, top-p and min-p, in transformers' order."""
    logits = (logits - logits.max()) / sampling.temperature
    logits = jax.lax.cond(
        sampling.top_k > 0, lambda x: _keep_best(x, jnp.ones_like(x), sampling.top_k), lambda x: x, logits
    )
    logits = jax.lax.cond(
        sampling.top_p < 1, lambda x: _keep_best(x, jax.nn.softmax(x), sampling.top_p), lambda x: x, logits
    )
    return jnp.where(logits >= jnp.log(sampling.min_p), logits, -jnp.inf)


def perturb(logits: Array, tokens: Array, sampling: Sampling, seed: Seed, position: Array) -> Array:
    """Draft logits for `tokens`, with the noise that will judge them."""
    return jax.lax.cond(
        sampling.temperature > 0,
        lambda: logits + sampling.temperature * gumbel(seed, position, tokens),
        lambda: logits,
    )


def gumbel(seed: Seed, position: ArrayLike, tokens: Int[Array, " *tokens"]) -> Float[Array, " *tokens"]:
    """Noise addressed by token, so that a few candidates get theirs without drawing it for the vocabulary."""
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    bits = jax.random.key_data(jax.vmap(lambda token: jax.random.fold_in(key, token))(tokens.ravel()))[:, 0]
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform)).reshape(tokens.shape)


def _keep_best(logits: Float[Array, " vocab"], weights: Float[Array, " vocab"], needed: Array) -> Array:
    """Keep the fewest best logits, none of them positive, whose weights add up to `needed`.

    Bisection finds the cut without a sort: non-negative floats order as their bits do.
    """
    distance = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def settle_bit(index: Array, cut: Array) -> Array:
        lower = cut ^ (1 << (30 - index))
        return jnp.where(jnp.where(distance <= lower, weights, 0).sum() >= needed, lower, cut)

    return jnp.where(distance <= jax.lax.fori_loop(0, 31, settle_bit, jnp.int32(2**31 - 1)), logits, -jnp.inf)
