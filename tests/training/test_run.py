"""Whole runs on tiny models."""

import dataclasses
import gc
import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import filelock
import jax
import numpy as np
import optax
import pytest
import tiny
from orbax.checkpoint._src.futures import future
from orbax.checkpoint._src.path import atomicity
from tensorboardX.proto.event_pb2 import Event

import tidar_jax
from tests.config.test_folders import contents
from tidar_jax import InputError
from tidar_jax.cli.main import main
from tidar_jax.config.parsing import train_config, train_config_from_flags
from tidar_jax.config.training import OptimizerConfig
from tidar_jax.ops.device import Execution
from tidar_jax.storage.open import open_model
from tidar_jax.storage.run import saved_steps
from tidar_jax.training import run as runs
from tidar_jax.training import trainer
from tidar_jax.training.resuming import Checkpoints, responder_key, run_to_resume
from tidar_jax.training.setup import starting_model
from tidar_jax.training.trainer import Optimizer, TrainState, train_step

SENTENCE = "the quick brown fox jumps over 13 lazy dogs, and naps."


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def adapter_config(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("adapter")
    prompts = write_rows(home / "prompts.jsonl", [{"prompt": f"{a} + {b}?"} for a in range(4) for b in range(4)])
    return {
        "output_dir": str(home / "run"),
        "model": str(folder),
        "drafter": {"lora_rank": 4, "head_width": 16},
        "template_args": {"think": False},
        "data": {"files": [prompts], "sequence_length": 64, "response_tokens": 16, "multi_turn_share": 0.25},
        "optimizer": {"learning_rate": 0.01},
        "evaluation": {"held_out": 2, "every": 20, "new_tokens": 8},
        "steps": 40,
        "log_every": 5,
        "save_every": 15,
    }


@pytest.fixture(scope="module")
def adapter_run(adapter_config):
    return tidar_jax.train(adapter_config)


@pytest.fixture
def after_step(monkeypatch):
    """`after_step(n, change)` passes the state that step n leaves through `change`."""

    def install(number, change):
        def step(*arguments):
            state, step_metrics = train_step(*arguments)
            return change(state) if state.step == number else state, step_metrics

        monkeypatch.setattr(trainer, "train_step", step)

    return install


@pytest.fixture
def short_config(adapter_config, adapter_run, tmp_path):
    """A new run that shares the adapter's compiled step and responses."""
    shutil.copytree(adapter_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "*.safetensors"))
    evaluation = adapter_config["evaluation"] | {"prompts": 0}
    return adapter_config | {"output_dir": str(tmp_path / "run"), "evaluation": evaluation}


@pytest.fixture
def copied_run(adapter_run, tmp_path):
    return Path(shutil.copytree(adapter_run, tmp_path / "run"))


def change_description(run, change):
    description = json.loads((run / "run.json").read_text())
    change(description)
    (run / "run.json").write_text(json.dumps(description))


def assert_refused_with_no_change(config, message):
    before = contents(Path(config["output_dir"]))
    with pytest.raises(InputError, match=message):
        tidar_jax.train(config)
    assert contents(Path(config["output_dir"])) == before


def test_metrics(adapter_run):
    records = metrics(adapter_run)
    assert [record["step"] for record in records] == list(range(5, 41, 5))
    assert [record["step"] for record in records if "tokens_per_forward" in record] == [20, 40]
    assert records[-1].keys() >= {"loss", "causal_loss", "diffusion_loss", "tokens_per_second", "held_out_loss"}
    assert records[0]["seconds_left"] > records[-1]["seconds_left"] == 0 < records[-1]["teraflops_per_device"]
    assert len(records[-1]["draft_accuracy"]) == tiny.K
    assert records[-1]["loss"] < 0.8 * records[0]["loss"]


def test_an_adapter_leaves_the_base_models_output_alone(adapter_run, base):
    for source in (adapter_run, adapter_run / "drafter.safetensors"):
        result = tidar_jax.load(source, dtype="float32").generate("2 + 5?", temperature=0.5, seed=0, max_new_tokens=30)
        plain = base.generate(
            "2 + 5?", method="ar", temperature=0.5, seed=0, max_new_tokens=30, template_args={"think": False}
        )
        assert (result.prompt_token_ids, result.token_ids) == (plain.prompt_token_ids, plain.token_ids)


def test_steps_pick_checkpoints(adapter_run):
    def masks(source, **options):
        return tidar_jax.load(source, **options).params["drafter"]["masks"]

    assert saved_steps(adapter_run) == [15, 30, 40]
    np.testing.assert_array_equal(masks(adapter_run), masks(adapter_run / "drafter.safetensors"))
    assert not np.array_equal(masks(adapter_run), masks(adapter_run, step=15))
    with pytest.raises(InputError, match=r"no checkpoint at step 7; it has \[15, 30, 40\]"):
        masks(adapter_run, step=7)


def test_resuming_is_exact_and_reuses_the_responses(adapter_config, adapter_run, tmp_path):
    run = Path(shutil.copytree(adapter_run, tmp_path / "run"))
    shutil.rmtree(run / "checkpoints" / "30")
    (run / "checkpoints" / "40").rename(run / "checkpoints" / "40.orbax-checkpoint-tmp")
    assert saved_steps(run) == [15]
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text()[:-30])
    compiled = train_step._cache_size()
    tidar_jax.train(adapter_config | {"output_dir": str(run)})
    assert train_step._cache_size() == compiled
    jax.tree.map(np.testing.assert_array_equal, tidar_jax.load(run).params, tidar_jax.load(adapter_run).params)
    assert [record["loss"] for record in metrics(run)] == [record["loss"] for record in metrics(adapter_run)]
    assert (run / "responses.jsonl").read_text() == (adapter_run / "responses.jsonl").read_text()


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_first(short_config, adapter_run, after_step, number, ending):
    run, handler = Path(short_config["output_dir"]), signal.getsignal(number)
    after_step(6, lambda state: signal.raise_signal(number) or state)
    with pytest.raises(ending):
        tidar_jax.train(short_config)
    assert (saved_steps(run), signal.getsignal(number)) == ([7], handler)
    assert metrics(tidar_jax.train(short_config | {"save_every": 40}))[-1]["loss"] == metrics(adapter_run)[-1]["loss"]


def test_no_save_is_skipped_and_the_newest_and_the_milestones_stay(short_config):
    run = tidar_jax.train(short_config | {"save_every": 6, "keep_checkpoints": 2, "keep_every": 12})
    assert saved_steps(run) == [12, 24, 36, 40]


@pytest.mark.slow
@pytest.mark.parametrize("before", [{"keep_every": 15, "keep_checkpoints": 1}, {"keep_checkpoints": 5}], ids=str)
def test_resuming_deletes_no_checkpoint_that_earlier_settings_kept(adapter_config, copied_run, before):
    change_description(copied_run, lambda description: description["settings"].update(before))
    config = adapter_config | {"output_dir": str(copied_run), "keep_checkpoints": 1}
    for _ in range(2):  # the second time, run.json has only the new settings
        shutil.rmtree(copied_run / "checkpoints" / "40")
        assert saved_steps(tidar_jax.train(config)) == [15, 30, 40]


def test_a_save_may_take_hours(adapter_config, tmp_path, monkeypatch):
    def slow_disk(write, timeout=None):
        if timeout is not None and timeout < 5 * 3600:
            raise TimeoutError("the write is still under way")
        return result(write, timeout)

    result = future.ChainedFuture.result
    monkeypatch.setattr(future.ChainedFuture, "result", slow_disk)
    weights = {"drafter": {"masks": jax.device_put(np.ones(2, np.float32))}}
    with Checkpoints(tmp_path, train_config(adapter_config)) as checkpoints:
        checkpoints.save(1, TrainState(1, weights, weights), {})
    assert saved_steps(tmp_path) == [1]


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_its_checkpoints(short_config, after_step):
    after_step(27, lambda state: state._replace(trained=jax.tree.map(lambda x: x * np.nan, state.trained)))
    with pytest.raises(InputError, match="stopped being finite at step 28"):
        tidar_jax.train(short_config | {"keep_checkpoints": 1})
    assert saved_steps(Path(short_config["output_dir"])) == [15]
    assert np.isfinite(tidar_jax.load(short_config["output_dir"]).params["drafter"]["masks"]).all()


@pytest.mark.parametrize("save_every", [15, 40])
def test_a_failed_background_save_fails_the_run(short_config, monkeypatch, save_every):
    async def disk_is_full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(atomicity.AtomicRenameTemporaryPath, "finalize", disk_is_full)
    with pytest.raises(InputError, match=r"checkpoints failed: No space left"):
        tidar_jax.train(short_config | {"save_every": save_every})
    assert saved_steps(Path(short_config["output_dir"])) == []


def test_a_full_disk_is_one_message_and_the_run_resumes(short_config, after_step, disk_room, caplog):
    def fill_disk(state):
        while not saved_steps(folder):
            time.sleep(0.05)
        disk_room(4000)
        return state

    folder = Path(short_config["output_dir"])
    after_step(29, fill_disk)
    with pytest.raises(InputError, match=r"checkpoints failed: [^/]*File too large\. Earlier checkpoints are intact"):
        tidar_jax.train(short_config)
    assert saved_steps(folder) == [15] and not [record for record in caplog.records if record.exc_info]
    disk_room()
    after_step(None, None)
    assert saved_steps(tidar_jax.train(short_config))[-1] == 40


def test_init_from_starts_at_a_checkpoint_and_resumes_without_it(short_config, adapter_run, after_step, tmp_path):
    source = Path(shutil.copytree(adapter_run, tmp_path / "source"))
    config = short_config | {"init_from": str(source / "checkpoints" / "30"), "model": "", "drafter": {}}
    with pytest.raises(InputError, match=r"drafter\.lora_rank must stay 4"):
        tidar_jax.train(config | {"init_from": str(source / "drafter.safetensors"), "drafter": {"lora_rank": 8}})
    with pytest.raises(InputError, match="give it as init_from"):
        tidar_jax.train(short_config | {"model": str(source)})
    start = starting_model(train_config(config), "float32")
    jax.tree.map(np.testing.assert_array_equal, start.params, open_model(str(source), "float32", step=30).params)

    after_step(4, lambda state: signal.raise_signal(signal.SIGINT) or state)
    with pytest.raises(KeyboardInterrupt):
        tidar_jax.train(config)
    shutil.rmtree(source)
    records = metrics(tidar_jax.train(config))
    assert len(records) == 8 and records[0]["loss"] < 0.9 * metrics(adapter_run)[0]["loss"]


def test_tensorboard_gets_every_number(short_config):
    run = tidar_jax.train(short_config | {"tensorboard": True, "save_every": 40})
    (path,), logged = (run / "tensorboard").iterdir(), {}
    with path.open("rb") as file:
        while header := file.read(12):  # a record is its length and a checksum, then the event and a checksum
            event = Event.FromString(file.read(int.from_bytes(header[:8], "little") + 4)[:-4])
            logged |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    for record in metrics(run):
        assert logged["loss", record["step"]] == pytest.approx(record["loss"])
        assert logged["draft_accuracy/2", record["step"]] == pytest.approx(record["draft_accuracy"][2])


def test_a_resumed_run_continues_its_wandb_run(short_config, after_step, monkeypatch):
    config = short_config | {"wandb": "team/project", "save_every": 40}
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"tidar-jax\[wandb\]"):
        tidar_jax.train(config)
    wandb = mock.MagicMock(__spec__="wandb")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    after_step(9, lambda state: signal.raise_signal(signal.SIGINT) or state)
    with pytest.raises(KeyboardInterrupt):
        tidar_jax.train(config)
    records = metrics(tidar_jax.train(config))
    first, second = wandb.init.call_args_list
    assert first.kwargs["id"] == second.kwargs["id"]
    assert (first.kwargs["entity"], first.kwargs["project"]) == ("team", "project")
    logged = [call.args[0] for call in wandb.init().__enter__().log.call_args_list]
    assert [(line["step"], line["loss"]) for line in logged] == [(line["step"], line["loss"]) for line in records]


def test_a_dry_run_reads_neither_weights_nor_data(adapter_config, adapter_run, folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    changes = {"model": str(tmp_path / "model"), "output_dir": str(tmp_path / "run")}
    (tmp_path / "config.yaml").write_text(json.dumps(adapter_config | changes))
    assert main(["train", "--config", str(tmp_path / "config.yaml"), "--data.files", "[absent]", "--dry_run"]) == 0
    params, report = open_model(str(adapter_run), "float32").params, capsys.readouterr().out
    trained, frozen = (sum(x.size for x in jax.tree.leaves(params[name])) for name in ("drafter", "params"))
    assert f"{trained:,} trained, {frozen:,} frozen" in report and "64 a step, 2,560 in 40 steps" in report
    assert re.search(r"Time +about 0:0\d:\d\d at \S+ s a step", report)
    assert not (tmp_path / "run").exists()


def test_a_used_folder_is_never_overwritten(adapter_config, adapter_run, tmp_path):
    before = metrics(adapter_run)
    with pytest.raises(InputError, match=r"another run: its optimizer\.learning_rate is 0\.01, not 0\.02"):
        tidar_jax.train(adapter_config | {"optimizer": {"learning_rate": 0.02}})
    with pytest.raises(InputError, match=r"another run: its template_args\.think is False, not None"):
        tidar_jax.train(adapter_config | {"template_args": {}})
    with filelock.FileLock(adapter_run / ".lock"), pytest.raises(InputError, match="another run is using"):
        tidar_jax.train(adapter_config)
    assert metrics(adapter_run) == before
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(InputError, match="not a training run"):
        tidar_jax.train(adapter_config | {"output_dir": str(tmp_path)})


def test_a_refused_resume_changes_nothing(adapter_config, copied_run):
    config, prompts = adapter_config | {"output_dir": str(copied_run)}, Path(adapter_config["data"]["files"][0])
    assert_refused_with_no_change(config | {"steps": 20}, "already at step 40")
    rows = prompts.read_text()
    try:
        prompts.write_text(rows.replace("3 + 3", "3 + 4"))
        assert_refused_with_no_change(config, "its fingerprint of data is")
    finally:
        prompts.write_text(rows)


def test_a_finished_run_without_its_checkpoints_is_never_overwritten(adapter_config, copied_run):
    shutil.rmtree(copied_run / "checkpoints")
    for change in ({}, {"seed": 1}):
        assert_refused_with_no_change(adapter_config | {"output_dir": str(copied_run)} | change, "a finished drafter")


def test_a_run_resumes_after_its_config_has_gained_fields(adapter_config, copied_run):
    def forget(description):
        settings = description["settings"]
        del settings["optimizer.clip_norm"], settings["batch_size"]
        description["settings"] = {name: value for name, value in settings.items() if not name.startswith("objective")}
        description["settings"] |= {"data.files": [], "data.mixture": [{"files": ["a"]}]}

    change_description(copied_run, forget)
    data = adapter_config["data"] | {"files": [], "mixture": [{"files": ["a"]}]}
    config = adapter_config | {"output_dir": str(copied_run), "data": data}
    assert run_to_resume(train_config(config))
    with pytest.raises(InputError, match=r"its optimizer\.clip_norm is 1\.0, not 2"):
        run_to_resume(train_config(config | {"optimizer": {"learning_rate": 0.01, "clip_norm": 2}}))


def test_responses_are_keyed_on_every_weight_and_setting_of_the_model(adapter_config, folder, tmp_path):
    config = train_config(adapter_config | {"init_from": "a run"})
    same, other = tiny.write_model(tmp_path / "same"), tiny.write_model(tmp_path / "other", rope_theta=5e5)
    bundle, *others = (open_model(str(model), "float32") for model in (folder, same, other))
    assert [responder_key(config, each) == responder_key(config, bundle) for each in others] == [True, False]

    checkpoint = dataclasses.replace(bundle, base=None, params=jax.tree.map(np.array, bundle.params))
    before = responder_key(config, checkpoint)
    checkpoint.params["params"]["embedding"][7, 7] *= -1
    assert responder_key(config, checkpoint) != before


@pytest.mark.parametrize(
    ("flag", "project"),
    [*((word, None) for word in ("false", "False", "off", "no", "null")), ("true", "tidar-jax"), ("a/b", "a/b")],
)
def test_a_word_for_on_or_off_is_no_wandb_project(flag, project):
    assert train_config_from_flags(["--model=m", "--data.arithmetic_problems=1", "--wandb", flag]).wandb == project


@pytest.mark.parametrize("name", ["a/b/c", "a:b", "a/", "x" * 129])
def test_a_name_that_wandb_would_refuse_is_refused_first(adapter_config, name):
    with pytest.raises(InputError, match="PROJECT or TEAM/PROJECT"):
        train_config(adapter_config | {"wandb": name})


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_weight_decay_shrinks_all_but_norm_scales_and_biases(name):
    optimizer = Optimizer(OptimizerConfig(name, 0.1, final_share=1, warmup_share=0, weight_decay=0.5), steps=1)
    layers = {"qkv": {"weight": np.ones((1, 2, 2)), "bias": np.ones((1, 2))}, "norm": {"scale": np.ones((1, 2))}}
    weights = {"params": {"embedding": np.ones((2, 2)), "output": np.ones((2, 2)), "layers": layers}}

    @jax.jit
    def with_no_gradient(weights):
        updates, _ = optimizer.update(jax.tree.map(lambda x: 0 * x, weights), optimizer.init(weights), weights)
        return optax.apply_updates(weights, updates)

    for path, weight in jax.tree.leaves_with_path(with_no_gradient(weights)):
        np.testing.assert_allclose(weight, 1 if path[-1].key in ("scale", "bias") else 0.95, rtol=1e-6)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("files", ["**/d/*", "ocdbt*/d/*", "manifest.ocdbt"])
def test_a_damaged_checkpoint_is_one_error(adapter_config, adapter_run, tmp_path, caplog, files):
    run = Path(shutil.copytree(adapter_run, tmp_path / "run"))
    for path in (run / "checkpoints" / "40" / "weights").glob(files):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match="40 cannot be read"):
        tidar_jax.load(run)
    assert_refused_with_no_change(adapter_config | {"output_dir": str(run), "log_every": 7}, "40 cannot be read")
    assert "Traceback" not in caplog.text


@pytest.fixture(scope="module")
def full_config(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("full")
    return {
        "output_dir": str(home / "run"),
        "model": str(folder),
        "architecture": {"context": 256},
        "recipe": "full",
        "drafter": {"drop_first": 0.5},
        "data": {"files": [write_rows(home / "text.jsonl", [{"text": SENTENCE}])], "sequence_length": 64},
        "optimizer": {"learning_rate": 0.004, "final_share": 0.02},
        "steps": 400,
        "batch_size": 2,
    }


@pytest.mark.slow
def test_an_overfitted_sequence_decodes_k_tokens_a_pass_from_any_prompt_length(full_config):
    model = tidar_jax.load(tidar_jax.train(full_config), dtype="float32")
    for method in ("anchor_bss", "anchor_lw"):
        for length in range(1, 2 * tiny.K + 1):
            result = model.generate(SENTENCE[:length], raw=True, method=method)
            assert result.text == SENTENCE[length:]
            assert np.mean(result.tokens_per_pass[:-1]) > tiny.K - 0.2


@pytest.mark.slow
def test_a_causal_fine_tune_has_no_drafter(full_config, tmp_path):
    changes = {"output_dir": str(tmp_path), "objective": {"masking": "none"}}
    model = tidar_jax.load(tidar_jax.train(full_config | changes), dtype="float32")
    assert model.transformer.drafter is None and "diffusion_loss" not in metrics(tmp_path)[-1]
    assert model.generate(SENTENCE[:5], raw=True).text == SENTENCE[5:]


@pytest.mark.slow
def test_only_the_original_model_answers_for_a_full_run_that_resumes(adapter_config, folder, tmp_path):
    def full(name, **changes):
        settings = {"recipe": "full", "drafter": {}, "evaluation": {"held_out": 0}, "steps": 4, "save_every": 2}
        settings |= {"output_dir": str(tmp_path / name), "optimizer": {"learning_rate": 0.1}}
        return adapter_config | settings | changes

    def forget_responses():
        shutil.rmtree(run / "prepared"), shutil.rmtree(run / "checkpoints" / "4"), (run / "responses.jsonl").unlink()

    origin = tidar_jax.train(full("origin"))
    run = tidar_jax.train(config := full("run", init_from=str(origin)))
    responses = sorted((run / "responses.jsonl").read_text().splitlines())
    forget_responses()
    tidar_jax.train(config)
    assert sorted((run / "responses.jsonl").read_text().splitlines()) == responses

    forget_responses()
    shutil.rmtree(origin / "checkpoints" / "4")
    with pytest.raises(InputError, match=r"only the run's first weights may write them: .*origin has changed"):
        tidar_jax.train(config)
    shutil.rmtree(origin)
    with pytest.raises(InputError, match="only the run's first weights may write them: there is no folder"):
        tidar_jax.train(config)
    (run / "responses.jsonl").write_text("\n".join(responses))
    assert saved_steps(tidar_jax.train(config)) == [2, 4]


def test_the_devices_hold_the_weights_once(short_config, adapter_config, folder, monkeypatch):
    def watch(owner, name):
        def watched(*arguments, **options):
            result = function(*arguments, **options)
            seen[name] = max(matrix_bytes() - before, seen.get(name, 0))
            return result

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    def matrix_bytes():
        """In arrays of the shape of one layer's matrix, or a stack of them."""
        return sum(x.nbytes for x in jax.live_arrays() if x.shape[-2:] == gate_up.shape and not x.is_deleted())

    gate_up, seen = np.empty((2 * tiny.LLAMA["intermediate_size"], tiny.ROWS), np.float32), {}
    gc.collect()
    before = matrix_bytes()
    watch(trainer, "train_step"), watch(runs, "decode_held_out")
    tidar_jax.train(short_config | {"evaluation": adapter_config["evaluation"], "save_every": 40})
    assert seen == dict.fromkeys(["train_step", "decode_held_out"], tiny.LLAMA["num_hidden_layers"] * gate_up.nbytes)


@pytest.mark.slow
def test_small_steps_in_bfloat16_move_the_norms(full_config, folder, after_step, monkeypatch, tmp_path):
    monkeypatch.setattr(runs, "execution_for", lambda *_: Execution("gpu", "bfloat16"))
    config = full_config | {"output_dir": str(tmp_path), "architecture": None, "optimizer": {}, "steps": 20}
    after_step(9, lambda state: signal.raise_signal(signal.SIGINT) or state)
    with pytest.raises(KeyboardInterrupt):
        tidar_jax.train(config)
    tidar_jax.train(config)
    models = tidar_jax.load(folder), tidar_jax.load(tmp_path, step=10), tidar_jax.load(tmp_path, step=20)
    moves = np.abs(np.diff([model.params["params"]["final_norm"]["scale"] for model in models], axis=0))
    assert (moves > 0).all() and (moves < 2e-4).all()  # far less than the gap between two bfloat16 numbers near 1
