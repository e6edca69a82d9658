"""The drafter that ships in the package."""

import dataclasses
import json

import jax
import pytest
import tiny
from flax.traverse_util import flatten_dict

import tidar_jax
from tidar_jax.config.model import SMOLLM2_135M
from tidar_jax.model.transformer import Transformer
from tidar_jax.storage.drafter_file import drafter_config, write_drafter
from tidar_jax.storage.open import BUNDLED_DRAFTER, open_model
from tidar_jax.storage.pretrained import open_tensors

SMOLLM2_1_7B = dataclasses.replace(SMOLLM2_135M, width=2048, mlp_width=8192, layers=24, heads=32, kv_heads=32)


@pytest.mark.parametrize(("size", "shape", "limit"), [("135M", SMOLLM2_135M, 12e6), ("1.7B", SMOLLM2_1_7B, 25e6)])
def test_the_file_is_small_and_holds_exactly_the_weights_that_the_model_declares(size, shape, limit):
    path = BUNDLED_DRAFTER.with_name(f"smollm2-{size.lower()}-instruct.safetensors")
    file = open_tensors(path)
    header = json.loads(file.metadata()["tidar_jax"])
    drafter, name = drafter_config(header["drafter"]), f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    assert path.stat().st_size <= limit
    assert (header["format_version"], header["base"]["name"], drafter.block_size) == (3, name, 8)
    model = Transformer(shape, drafter)
    declared = flatten_dict(jax.eval_shape(model.random_params, jax.random.key(0))["drafter"], sep="/")
    stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    assert stored == {name: weight.shape for name, weight in declared.items()}


def test_a_model_gets_a_bundled_drafter_only_if_that_was_trained_on_it(folder, tmp_path, monkeypatch):
    assert tidar_jax.load(folder).transformer.drafter is None
    bundle = open_model(str(folder), "float32")
    weights = tiny.lively_params(Transformer(bundle.config, tiny.DRAFTER))
    write_drafter(tmp_path / "its.safetensors", dataclasses.replace(bundle, params=weights, drafter=tiny.DRAFTER))
    monkeypatch.setattr("tidar_jax.storage.open.BUNDLED_DRAFTER", tmp_path / "another.safetensors")
    assert tidar_jax.load(folder).transformer.drafter == tiny.DRAFTER


@pytest.mark.parametrize(
    "dtype", [pytest.param(None, marks=pytest.mark.slow), pytest.param("int8", marks=pytest.mark.exhaustive)]
)
def test_it_saves_passes_and_keeps_the_ids_with_a_chain_and_with_a_tree(optimized, dtype):
    model, prompt = tidar_jax.load(dtype=dtype), "Tom has 3 boxes of 8 pens and gives away 5. How many are left?"
    for temperature in (0.0, 0.8):
        options = {"max_new_tokens": 48, "temperature": temperature, "seed": 0}
        plain = model.generate(prompt, method="ar", **options)
        for method in ("anchor_lw", "adaptive"):
            result = model.generate(prompt, method=method, block_size=3, **options)
            assert result.token_ids == plain.token_ids
            assert result.forwards < 0.8 * plain.forwards
