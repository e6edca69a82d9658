"""A projection for training in bfloat16.

Left to JAX, the backward pass would multiply float32 gradients, at half the speed, and keep four float32 copies of the
MLP's activations.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.ops import xla
from tidar_jax.ops.xla import Finish, Gate, Linear, Norm


@xla.keeping_products
def project(
    x: Float[Array, "*rows inputs"], linear: Linear, dtype: str, norm: Norm | None, finish: Finish | None
) -> Any:
    """`xla.project`, except that the MLP's wide activations are rounded to `dtype`."""
    result = dtype if isinstance(finish, Gate) else "float32"

    def matmul(x: Array, weight: Any, dtype: str) -> Array:
        return xla.product(_matmul(result, x.astype(dtype), weight.astype(dtype))).astype(jnp.float32)

    y = xla.project(x, linear, dtype, norm, finish, matmul, may_divide_late=False)
    return jax.tree.map(lambda each: each.astype(result), y)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(result: str, x: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]) -> Array:
    return jnp.matmul(x, weight.T, preferred_element_type=result)


def _gradients(_: str, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (x, weight), gradient = operands, gradient.astype(operands[0].dtype)
    return gradient @ weight, gradient.T @ x


_matmul.defvjp(lambda result, *operands: (_matmul(result, *operands), operands), _gradients)
