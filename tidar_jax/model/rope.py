"""Rotary position embedding, with the ways of stretching it over a longer context."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tidar_jax.config.model import LayerConfig, ModelConfig, RopeConfig
from tidar_jax.ops.device import Execution
from tidar_jax.ops.xla import Rotation


def rotation_at(
    positions: Int[Array, "batch rows"], config: ModelConfig, layer: LayerConfig, execution: Execution
) -> Rotation:
    """In float32 whatever the model's dtype."""
    rope, apply = layer.rope, execution.ops.elementwise
    angles = positions[..., None].astype(jnp.float32) * frequencies(rope, layer.head_dim)
    cos, sin = rope.amplitude * apply("cos", angles), rope.amplitude * apply("sin", angles)
    # Attention divides by the root of the head's size, so the queries make up for any other divisor.
    gain = math.sqrt(layer.head_dim / (config.score_dim or layer.head_dim))
    if not rope.query_growth:
        return Rotation(cos, sin, None if gain == 1 else jnp.full(positions.shape, gain, jnp.float32))
    # From a table, since XLA's rounding here could depend on the shape.
    scales = 1 + rope.query_growth * np.log1p(np.arange(config.context // rope.original_context + 2))
    return Rotation(cos, sin, jnp.float32(gain * scales)[positions // rope.original_context])


def frequencies(rope: RopeConfig, head_dim: int) -> Float[np.ndarray, " half_head_dim"]:
    """Each kind of scaling slows some share of each frequency by `rope.factor`."""
    pairs = np.arange(head_dim // 2)
    # Rounded to float32 before the division, as in transformers: far into a context the last bit shows.
    plain = 1 / (rope.theta ** (2 * pairs / head_dim).astype(np.float32).astype(float)).astype(np.float32)
    match rope.kind:
        case "default" | "linear":
            slowed = np.ones(len(pairs))
        case "proportional":
            plain, slowed = plain * (pairs < rope.partial_rotary_factor * head_dim // 2), np.ones(len(pairs))
        case "llama3":
            turns = rope.original_context * plain / (2 * math.pi)
            slowed = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
        case "yarn":
            low, high = (
                head_dim * math.log(rope.original_context / (2 * math.pi * turns)) / (2 * math.log(rope.theta))
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_dim - 1)
            slowed = (pairs - low) / ((high - low) or 1e-3)
    slowed = slowed.clip(0, 1).astype(np.float32)
    return plain / np.float32(rope.factor) * slowed + plain * (1 - slowed)
