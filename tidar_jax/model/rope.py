"""Rotary position embedding, in float32 whatever the model's dtype."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tidar_jax.config.model import ModelConfig, RopeConfig
from tidar_jax.model.execution import Execution
from tidar_jax.ops.xla import Rotation


def rotation_at(positions: Int[Array, "batch rows"], config: ModelConfig, execution: Execution) -> Rotation:
    rope, apply = config.rope, execution.ops.elementwise
    angles = positions[..., None].astype(jnp.float32) * frequencies(rope, config.head_dim)
    cos, sin = rope.amplitude * apply("cos", angles), rope.amplitude * apply("sin", angles)
    if not rope.query_growth:
        return Rotation(cos, sin)
    # From a table, since XLA's rounding here could depend on the shape.
    scales = 1 + rope.query_growth * np.log1p(np.arange(config.context // rope.original_context + 2))
    return Rotation(cos, sin, jnp.float32(scales)[positions // rope.original_context])


def frequencies(rope: RopeConfig, head_dim: int) -> Float[np.ndarray, " half_head_dim"]:
    """Each kind of scaling slows some share of each frequency by `rope.factor`."""
    pairs = np.arange(head_dim // 2)
    # Rounded to float32 before the division, as in transformers: far into a context the last bit shows.
    plain = 1 / (rope.theta ** (2 * pairs / head_dim).astype(np.float32).astype(float)).astype(np.float32)
    match rope.kind:
        case "default" | "linear":
            slowed = np.ones(len(pairs))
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
