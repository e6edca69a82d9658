"""Weights in 8 bits, with a scale for each output. Activations keep their precision."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int8


class Quantized(struct.PyTreeNode):
    """Stands for the matrix `values * scale[:, None]`."""

    values: Int8[Array, "outputs inputs"]
    scale: Float[Array, " outputs"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Matrix = Float[Array, "outputs inputs"] | Quantized


def is_matrix(weight: Any) -> bool:
    return len(getattr(weight, "shape", ())) == 2


@jax.jit
def quantize(weight: Float[Array, "outputs inputs"]) -> Quantized:
    weight = weight.astype(jnp.float32)
    scale = jnp.abs(weight).max(-1) / 127
    return Quantized(jnp.round(weight / jnp.where(scale > 0, scale, 1)[:, None]).astype(jnp.int8), scale)
