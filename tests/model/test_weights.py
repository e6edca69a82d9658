"""Weights as `load` holds them: with LoRA folded in, and in 8 bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import tidar_jax
from tidar_jax.model.weights import map_parameters, pack, pack_layers, release, unpack
from tidar_jax.ops.cpu.projection import Panels
from tidar_jax.ops.device import Execution
from tidar_jax.ops.xla import quantize


def packed(model, int8=False, kernel="xla"):
    execution = Execution(attention=kernel)
    transformer, params = model.transformer.clone(execution=execution), pack_layers(dict(model.params), execution, int8)
    return dataclasses.replace(model, transformer=transformer, params=params)


@pytest.mark.parametrize("kernel", ["xla", "cpu"])
def test_packing_changes_neither_output_nor_drafts(model, kernel):
    folded = packed(model, kernel=kernel)
    assert (folded.params["drafter"]["layer_0"]["qkv"]["lora_down"] is not None) == (kernel == "cpu")
    before, after = (tiny.first_state(each, "hello", method="anchor_lw") for each in (model, folded))
    np.testing.assert_array_equal(after.draft.tokens, before.draft.tokens)
    np.testing.assert_allclose(after.draft.probs, before.draft.probs, rtol=1e-3)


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


@pytest.mark.parametrize(("kernel", "dtype"), [("xla", "float32"), ("cpu", "float32"), ("cpu", "bfloat16")])
@pytest.mark.parametrize("int8", [False, True])
def test_unpacking_gives_back_the_plain_weights_and_nothing_is_shared(model, kernel, dtype, int8):
    def on_the_grid(parameter, x):
        """Values that packing need not round."""
        steps = np.clip(np.round(x * 64), -127, 127)
        steps[..., 0] = 127
        return np.float32(steps / 64)

    expected = map_parameters(on_the_grid, jax.device_get(model.weights()))
    given = jax.tree.map(jnp.array, expected)
    params = pack(given, Execution("cpu", dtype, kernel), int8)
    release(given)
    actual = unpack(params, model.transformer.config, tiny.DRAFTER.lora_rank)
    release(params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(np.float32(a), b, rtol=1e-6), actual, expected)


def test_new_weights_give_their_own_text_and_wrong_ones_are_refused(model, tmp_path):
    other = tidar_jax.load(tiny.write_model(tmp_path / "other", seed=5), dtype="float32", attention="xla")
    changed = model.with_weights(other.weights())
    jax.tree.map(np.testing.assert_array_equal, changed.weights()["drafter"], model.weights()["drafter"])
    exported = tidar_jax.load(changed.export(tmp_path / "export"), dtype="float32", attention="xla")
    jax.tree.map(np.testing.assert_array_equal, exported.weights(), changed.weights())
    texts = [each.generate("hello", max_new_tokens=9, method="ar").text for each in (model, other, changed)]
    assert texts[0] != texts[1] == texts[2]

    weights = model.weights()
    weights["params"]["embedding"] = weights["params"]["embedding"][1:]
    with pytest.raises(tidar_jax.InputError, match=r"params/embedding is \(63, 64\), and in this model \(64, 64\)"):
        model.with_weights(weights)


@pytest.mark.parametrize(
    ("axis", "kind", "message"), [("x", "Auto", "an axis 'x'"), ("data", "Explicit", "is Explicit")]
)
def test_a_mesh_that_would_split_nothing_is_refused(folder, axis, kind, message):
    mesh = jax.make_mesh((1,), (axis,), (getattr(jax.sharding.AxisType, kind),))
    with pytest.raises(tidar_jax.InputError, match=message):
        tidar_jax.load(folder, mesh=mesh)
