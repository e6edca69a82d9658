"""The train step's matmul on a CPU."""

import contextlib
import dataclasses

import jax
import numpy as np
import optax
import pytest

from tests.ops.test_cpu_kernels import held_to_avx2, normal
from tests.training.test_losses import TOKENS, gradients_of, pack, recipe_for
from tidar_jax.model.weights import stack_layers
from tidar_jax.ops.cpu import int16


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(int16, "_SMALLEST", 0)


def with_gradients(matmul, x, weight):
    y, backward = jax.vjp(lambda *operands: matmul(*operands, "float32"), x, weight)
    return y, *backward(normal(2, *y.shape))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "target"), [(613, 37, 70, held_to_avx2), (5, 530, 96, contextlib.nullcontext)]
)
def test_the_product_and_its_gradients_are_closer_than_bfloat16s(rows, inputs, outputs, target):
    operands = normal(0, rows, inputs) * np.float32(10.0 ** (np.arange(rows) % 3))[:, None], normal(1, outputs, inputs)
    with target():
        actual = jax.jit(with_gradients, static_argnums=0)(int16.matmul, *operands)
    for ours, exact in zip(actual, with_gradients(lambda x, weight, _: x @ weight.T, *operands), strict=True):
        assert 0 < np.linalg.norm(ours - exact) < 1e-3 * np.linalg.norm(exact)


def test_the_largest_sum_does_not_overflow_and_what_is_not_finite_stays_in_its_row():
    x = np.float32([1, -1e20, 0, 1, 1])[:, None].repeat(256, 1)
    x[3:, 7] = np.nan, np.inf
    y = np.asarray(int16.matmul(x, np.ones((16, 256), np.float32), "float32"))
    np.testing.assert_allclose(y[:3], 256 * x[:3, :16], rtol=1e-5)
    assert not np.isfinite(y[3:]).any()


@pytest.mark.slow
def test_a_steps_gradients_are_near_float32s(model, monkeypatch):
    monkeypatch.setattr(int16, "_SMALLEST", len(TOKENS) * 64 * 192)  # the MLP's, so that few are compiled
    exact = recipe_for(model)
    execution = dataclasses.replace(exact.model.execution, int16=True, remat=True)
    rounded = dataclasses.replace(exact, model=exact.model.clone(execution=execution))
    weights = exact.split(stack_layers(model.params, model.transformer.config))
    expected, actual = (gradients_of(recipe, *weights, pack(TOKENS))[0] for recipe in (exact, rounded))
    assert 0 < optax.tree.norm(optax.tree.sub(actual, expected)) < 0.02 * optax.tree.norm(expected)
