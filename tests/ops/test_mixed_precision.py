"""Training in bfloat16, as on an accelerator."""

import re

import jax
import numpy as np
import pytest

from tests.ops.test_hopper import projection
from tidar_jax.ops import mixed_precision, xla


@pytest.mark.parametrize("finish", ["gate", "residual", "heads"])
def test_gradients_are_near_float32s_and_no_matmul_takes_float32(finish):
    x, linear, _, norm, last = projection(finish, 2, 5, 64, 320, 4, "bfloat16")

    def gradients(ops, dtype):
        def loss(x, weight, up):
            changed = linear.replace(weight=weight, lora=linear.lora.replace(up=up))
            return sum(
                (y * np.cos(np.arange(y.size)).reshape(y.shape)).sum()
                for y in jax.tree.leaves(ops.project(x, changed, dtype, norm, last))
            )

        return jax.jit(jax.grad(loss, (0, 1, 2)))

    arguments = x, np.float32(linear.weight), np.float32(linear.lora.up)
    mixed = gradients(mixed_precision, "bfloat16")
    for actual, expected in zip(mixed(*arguments), gradients(xla, "float32")(*arguments), strict=True):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
    operands = re.findall(
        r"dot_general .*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", mixed.lower(*arguments).as_text()
    )
    assert set(operands) == {("bf16", "bf16")}
