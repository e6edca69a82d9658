"""Tests that need four devices. A process cannot add any, so test_scaling.py runs these in a new one."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import optax
import pytest
import tiny

import tidar_jax
from tests.decoding.test_rollouts import PADDED, rollouts
from tidar_jax.api import Model
from tidar_jax.config.mesh import MeshConfig
from tidar_jax.config.training import ObjectiveConfig
from tidar_jax.data.batches import Batch
from tidar_jax.model.weights import place, stack_layers
from tidar_jax.ops.sharding import make_mesh
from tidar_jax.storage.drafter_file import write_drafter
from tidar_jax.storage.pretrained import read_base
from tidar_jax.storage.run import read_checkpoint
from tidar_jax.training import hosts
from tidar_jax.training.losses import LOSSES
from tidar_jax.training.trainer import Recipe, train_step

SHAPES = [(4, 1, 1), (1, 4, 1), (1, 1, 4), (2, 2, 1), (2, 1, 2), (1, 2, 2)]
SEQUENCES, LENGTH = 8, 16


@functools.cache
def gradients(model, recipe, shape, micro_batch_size):
    generator = np.random.default_rng(0)
    index, split = np.arange(LENGTH), generator.integers(2, LENGTH, (SEQUENCES, 1))
    positions = np.int32(index - split * (index >= split))
    loss_mask = (positions > 0) & (generator.random(positions.shape) < generator.random((SEQUENCES, 1)))
    batch = Batch(generator.integers(tiny.VOCAB, size=positions.shape), positions, 1 + (index >= split), loss_mask)

    loss = LOSSES[recipe](ObjectiveConfig(mask_rows=LENGTH))
    objective = Recipe(model.transformer.scanned(remat=True), loss, None, micro_batch_size)
    weights = jax.device_get(stack_layers(model.params, model.transformer.config))

    @jax.jit
    def compute(trained, frozen, batch):
        return objective.gradients(trained, frozen, loss.examples(objective.model, batch, jax.random.key(0)))

    with jax.set_mesh(make_mesh(MeshConfig(*shape))):
        trained = place(weights)
        frozen = {"params": trained.pop("params")} if recipe == "adapter" else {}
        return jax.device_get(compute(trained, frozen, hosts.whole_batch(batch, SEQUENCES)))


@pytest.fixture(scope="module")
def models(base, model):
    paper = dataclasses.replace(tiny.DRAFTER, block_attention="bidirectional", lora_rank=0, head_width=0)
    return {"adapter": model, "full": tiny.with_drafter(base, paper)}


@pytest.mark.parametrize(("recipe", "shape"), [*(("full", shape) for shape in SHAPES), ("adapter", (1, 2, 2))], ids=str)
def test_a_mesh_gives_the_one_device_loss_and_gradients(models, recipe, shape):
    expected, actual = gradients(models[recipe], recipe, (1, 1, 1), None), gradients(models[recipe], recipe, shape, 1)
    assert expected[1]["loss"] > 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5, equal_nan=False), actual, expected)


def test_weights_load_into_their_shards(folder, base):
    with jax.set_mesh(make_mesh(MeshConfig(fsdp=2, tensor=-1))):
        params = read_base(str(folder), "float32").params
    jax.tree.map(np.testing.assert_array_equal, params, base.params)
    for weight in jax.tree.leaves(params):
        assert weight.addressable_shards[0].data.size == weight.size // (4 if weight.ndim == 2 else 1)


def test_tensor_parallel_decoding_gives_the_one_device_ids(model, base, folder, tmp_path):
    params = jax.device_get(model.params)
    bundle = dataclasses.replace(read_base(str(folder), "float32"), params=params, drafter=tiny.DRAFTER)
    write_drafter(tmp_path / "drafter.safetensors", bundle)
    split = tidar_jax.load(tmp_path / "drafter.safetensors", dtype="float32", tensor_parallel=2)
    assert split.params["params"]["layer_0"]["qkv"]["weight"].addressable_shards[0].data.shape[0] == tiny.ROWS
    prompts, options = ["hello", "1 + 2?", "a"], {"temperature": 0.7, "seed": 0, "max_new_tokens": 30, "batch_size": 2}
    results, plain = split.generate(prompts, **options), base.generate(prompts, method="ar", **options)
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    assert max(results[0].rows_per_pass) > 1
    assert split.score("a", "bc") == pytest.approx(base.score("a", "bc"), abs=1e-4)


def test_a_callers_own_mesh_decodes_and_trains(model, base, folder):
    mesh = jax.make_mesh((2, 2), ("tensor", "data"), (jax.sharding.AxisType.Auto,) * 2)
    split = tidar_jax.load(folder, dtype="float32", mesh=mesh).with_drafter(lora_rank=4, head_width=0)
    assert split.params["params"]["layer_0"]["qkv"]["weight"].addressable_shards[0].data.shape[0] == tiny.ROWS
    results, plain = (each.generate(["hello", "a"], max_new_tokens=9, method="ar") for each in (split, base))
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]

    def loss(model):
        recipe = tidar_jax.Recipe(model.trainable(), tidar_jax.AdapterLoss(), optax.adafactor(0.01, 4))
        batches = tidar_jax.batches([{"text": "one and two"}, {"text": "three"}], model.tokenizer, LENGTH, 2)
        with jax.set_mesh(model.mesh):
            return tidar_jax.Trainer(recipe, model.weights(), batches).train(3)["loss"]

    assert loss(split) == pytest.approx(loss(base.with_drafter(lora_rank=4, head_width=0)), rel=1e-3)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_rollout_function_runs_on_a_mesh_with_a_callers_own_axes(base, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (getattr(jax.sharding.AxisType, kind),) * 2)
    expected, weights = rollouts(base, base.weights()), base.weights()
    with jax.set_mesh(mesh):
        weights = jax.tree.map(lambda x: jax.device_put(x, jax.P(*[None] * (x.ndim - 1), "y")), weights)
        actual = rollouts(base, weights, jax.device_put(PADDED, jax.P("x")))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


def test_with_fsdp_the_responses_are_written_by_a_model_that_is_split_by_tensor(folder, base, tmp_path, monkeypatch):
    class Ready(Exception): ...

    def ready(config, bundle, *_):
        assert bundle.params["params"]["embedding"].sharding.spec == jax.P(None, "fsdp")
        raise Ready

    def updates(model, *arguments, **options):
        meshes.append(model.params["params"]["embedding"].sharding.mesh.shape)
        return real_updates(model, *arguments, **options)

    meshes, real_updates = [], Model.updates
    (tmp_path / "rows").write_text('{"prompt": "a"}')
    data = {"files": [str(tmp_path / "rows")], "sequence_length": LENGTH, "response_tokens": 6}
    config = {"output_dir": str(tmp_path / "run"), "model": str(folder), "data": data, "batch_size": 2}
    with monkeypatch.context() as patch, pytest.raises(Ready):
        patch.setattr(Model, "updates", updates)
        patch.setattr("tidar_jax.training.run.Run", ready)
        patch.setattr("tidar_jax.training.dry_run.compile_step", lambda *_: jax.jit(abs).lower(1).compile())
        tidar_jax.train(config | {"mesh": {"fsdp": 2}})
    assert meshes == [{"data": 1, "fsdp": 1, "tensor": 2}]
    written = json.loads((tmp_path / "run" / "responses.jsonl").read_text())["token_ids"]
    assert written == base.generate("a", method="ar", max_new_tokens=6).token_ids


def test_a_run_resumes_on_another_mesh_and_loads_on_one_device(folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"text": f"{n} + {n} = {2 * n}"}) + "\n" for n in range(40))
    )
    config = {
        "model": str(folder),
        "recipe": "full",
        "data": {"files": [str(tmp_path / "rows.jsonl")], "sequence_length": LENGTH},
        "optimizer": {"learning_rate": 1e-3},
        "evaluation": {"held_out": 3, "prompts": 0},
        "steps": 4,
        "batch_size": 4,
        "save_every": 2,
    }

    def resumed(name, mesh):
        shutil.copytree(tmp_path / "whole", tmp_path / name)
        shutil.rmtree(tmp_path / name / "checkpoints" / "4")
        return tidar_jax.train(config | {"output_dir": str(tmp_path / name), "mesh": mesh})

    def last_losses(run):
        record = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        return [record["loss"], record["held_out_loss"]]

    mesh, compiled = {"fsdp": 2, "tensor": 2}, train_step._cache_size()
    whole = tidar_jax.train(config | {"output_dir": str(tmp_path / "whole"), "mesh": mesh})
    assert last_losses(resumed("same", mesh)) == last_losses(whole)
    assert train_step._cache_size() == compiled + 1
    assert last_losses(resumed("alone", {})) == pytest.approx(last_losses(whole), rel=1e-4)

    alone = tidar_jax.load(whole, dtype="float32", attention="xla").params
    assert {len(weight.devices()) for weight in jax.tree.leaves(alone)} == {1}
    with jax.set_mesh(make_mesh(MeshConfig(fsdp=4))):
        spread = read_checkpoint(whole, "float32")
    assert spread["params"]["layer_1"]["qkv"]["weight"].addressable_shards[0].data.shape[1] == tiny.ROWS // 4
    jax.tree.map(np.testing.assert_array_equal, spread, alone)
