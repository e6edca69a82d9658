"""Weights as `load` holds them: with LoRA folded in, and in 8 bits."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny

from tidar_jax.model.execution import Execution
from tidar_jax.model.packing import pack
from tidar_jax.ops.cpu.panels import Panels
from tidar_jax.ops.quantization import quantize


def packed(model, int8=False, kernel="xla"):
    execution = Execution(attention=kernel)
    transformer, params = model.transformer.clone(execution=execution), pack(dict(model.params), execution, int8)
    return dataclasses.replace(model, transformer=transformer, params=params)


@pytest.mark.parametrize("kernel", ["xla", "cpu"])
def test_packing_changes_neither_output_nor_drafts(model, kernel):
    folded = packed(model, kernel=kernel)
    assert ("lora_down" in folded.params["drafter"]["layer_0"]["qkv"]) == (kernel == "cpu")
    before, after = (tiny.first_state(each, "hello", method="anchor_lw") for each in (model, folded))
    np.testing.assert_array_equal(after.draft.tokens, before.draft.tokens)
    np.testing.assert_allclose(after.draft.reach, before.draft.reach, rtol=1e-3)


def matmul(kernel, x, weight):
    return jax.jit(Execution(attention=kernel).matmul)(x, Panels.of(weight) if kernel == "cpu" else weight)


@pytest.mark.parametrize("kernel", ["xla", "cpu"])
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_a_cpu_does_not_round_activations_to_bfloat16(rows, kernel):
    generator = np.random.default_rng(rows)
    weight, x = generator.standard_normal((40, 96)).astype("bfloat16"), generator.standard_normal((rows, 96), "float32")
    np.testing.assert_allclose(matmul(kernel, x, weight), x @ np.float32(weight).T, atol=1e-4)


@pytest.mark.parametrize("kernel", ["xla", "cpu"])
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_an_int8_matmul_is_that_of_the_rounded_weights(rows, kernel):
    generator = np.random.default_rng(rows)
    weight, x = generator.standard_normal((40, 96), np.float32), generator.standard_normal((rows, 96), np.float32)
    weight[0], weight[1], x[:, 5] = 0, 1000 * weight[1], 30
    held = quantize(weight)
    rounded = np.asarray(held.values * held.scale[:, None])
    assert (abs(rounded - weight) <= abs(weight).max(-1, keepdims=True) / 253).all()
    error = matmul(kernel, x, held) - x @ rounded.T
    assert (abs(error) <= 2e-3 * np.linalg.norm(rounded, axis=-1)).all()
    np.testing.assert_allclose(Execution().look_up(held, np.array([1, 7])), rounded[[1, 7]], rtol=1e-6)


@pytest.mark.parametrize("kernel", ["xla", "cpu"])
def test_int8_drafts_and_decodes_close_to_float32(model, kernel):
    small = packed(model, int8=True, kernel=kernel)
    assert small.params["params"]["output"].values.dtype == "int8"
    result = small.generate("hello", max_new_tokens=12, method="anchor_lw")
    logits = tiny.causal_logits(model, result.prompt_token_ids + result.token_ids[:-1])[-12:, : tiny.VOCAB]
    assert (logits.max(-1) - logits[np.arange(12), result.token_ids] < 0.1 * logits.std()).all()
