"""A head that moves to another model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from tidar_jax import InputError
from tidar_jax.config.parsing import train_config
from tidar_jax.model.draft_head import RULED_OUT, Proposal, prompt_lookup, tokens_before
from tidar_jax.storage.drafter_file import write_drafter
from tidar_jax.storage.open import open_model
from tidar_jax.training import head_transfer
from tidar_jax.training.setup import starting_model


@pytest.fixture
def source(folder, model):
    return dataclasses.replace(open_model(str(folder), "float32"), params=model.params, drafter=tiny.DRAFTER)


def test_a_wider_model_that_computes_the_same_gets_the_same_scores(source, model, monkeypatch):
    monkeypatch.setattr(head_transfer, "_RIDGE", 1e-4)
    random, head, text = np.random.default_rng(0), model.transformer.draft_head(), jnp.int32([3, 7, 3, 9, 3])
    old, hidden = random.standard_normal((64, 8), "f"), random.standard_normal((2, 1, 8), "f")
    widen = np.linalg.qr(random.standard_normal((32, 8), "f"))[0].T * 2  # which keeps a vector's RMS
    shapes = jax.eval_shape(lambda key: head.random_params(key, 8), jax.random.key(0))
    weights = jax.tree.map(lambda x: 0.3 * random.standard_normal(x.shape, "f"), shapes)

    def bundle(output, **more):
        config = dataclasses.replace(source.config, width=output.shape[1])
        return dataclasses.replace(source, config=config, params={"params": {"output": output}, **more})

    @jax.jit
    def scores(weights, hidden, output):
        proposal = Proposal(jnp.array([1]), *hidden, jnp.int32([[9, 4]]), jnp.float32([[1, 0]]), jnp.array([True]))
        recent = tokens_before(text, jnp.array([5]))
        return head.score(weights, proposal, recent, prompt_lookup(text, recent, 0, 5), output)[1]

    new = old @ widen / 4
    moved = head_transfer.transferred_head(bundle(old, drafter={"head": weights}), bundle(new), tiny.DRAFTER)
    expected = scores(weights, hidden, old)
    assert np.ptp(expected[expected > RULED_OUT]) > 1
    np.testing.assert_allclose(scores(moved, hidden @ widen, new), expected, atol=0.02)


def test_a_config_takes_the_head_alone_and_only_one_that_fits(source, folder, tmp_path):
    write_drafter(path := tmp_path / "its.safetensors", source)
    config = {"model": str(folder), "head_from": str(path), "data": {"files": ["f"], "sequence_length": 64}}
    drafter = starting_model(train_config(config | {"drafter": {"head_width": 16}}), "float32").params["drafter"]
    np.testing.assert_array_equal(drafter["head"]["common"], source.params["drafter"]["head"]["common"])
    assert not np.any(drafter["layer_0"]["qkv"]["lora_up"])
    with pytest.raises(InputError, match="this head_width"):
        starting_model(train_config(config), "float32")
    (other := tmp_path / "other").mkdir()
    tiny.write_tokenizer(other, adds_bos=False)
    with pytest.raises(InputError, match="same tokenizer"):
        target = dataclasses.replace(source, tokenizer=type(source.tokenizer)(other))
        head_transfer.transferred_head(source, target, tiny.DRAFTER)
