"""`train`: from a config to a run's folder."""

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import jax
from rich.progress import Progress

from tidar_jax.api import Model, load
from tidar_jax.config.errors import InputError, require
from tidar_jax.config.mesh import FSDP_AXIS
from tidar_jax.config.parsing import train_config
from tidar_jax.config.training import DrafterChoices, EvaluationConfig, TrainConfig
from tidar_jax.data.dataset import Corpus, open_corpus
from tidar_jax.data.store import undone_if_refused
from tidar_jax.decoding.methods import fixed_rows
from tidar_jax.decoding.requests import Result, tokens_per_forward, tokens_per_second
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Params, into_stacks, out_of_stacks, release, unstack_layers
from tidar_jax.ops.device import Execution, decoding_execution, running_on
from tidar_jax.storage.drafter_file import drafter_config, write_drafter
from tidar_jax.storage.hub import DRAFTER_FILE
from tidar_jax.storage.pretrained import Bundle
from tidar_jax.storage.run import (
    Description,
    saved_steps,
    write_description,
)
from tidar_jax.training import dry_run, hosts
from tidar_jax.training.hosts import held_signals, obey
from tidar_jax.training.metrics import metrics_log, progress_display, require_trackers, speeds, summary
from tidar_jax.training.resuming import (
    Checkpoints,
    Inputs,
    claim,
    has_moved_on,
    inputs_of,
    is_responder,
    loss_identity,
    recorded_inputs,
    require_same,
    restore,
    run_to_resume,
    settings_of,
    steps_to_keep,
)
from tidar_jax.training.setup import (
    execution_for,
    recipe_for,
    responding_model,
    starting_model,
    starting_shapes,
    transformer_for,
)
from tidar_jax.training.trainer import Loss, Recipe, Trainer


def train(config: TrainConfig | Mapping[str, Any] | str | PathLike[str], loss: Loss | None = None) -> Path:
    """Train, or resume, the run that a config, a mapping or a YAML file describes. Returns its folder.

    Args:
        loss: In place of the recipe's. It must train the same collections.
    """
    config = train_config(config)
    folder = config.folder
    require_trackers(config)
    hosts.join(config.cluster)
    execution = execution_for(config)
    with running_on(hosts.training_mesh(config)):
        if config.dry_run:
            report = dry_run.report(config, recipe_for(config, transformer_for(config, *starting_shapes(config)), loss))
            hosts.on_leader(lambda: print(report))
            return folder
        with contextlib.ExitStack() as claimed, progress_display() as progress:
            hosts.on_leader(lambda: claimed.enter_context(claim(config)))
            held_out = _train(config, execution, loss, progress).held_out_prompts()
    if config.evaluation.compare and held_out:
        with running_on(None):
            is_exact = decoding_execution().is_exact  # in any dtype, where XLA needs float32
        print(comparison(load(folder, dtype=None if is_exact else "float32"), held_out, config.evaluation))
    return folder


def _train(config: TrainConfig, execution: Execution, loss: Loss | None, progress: Progress) -> Corpus:
    """Returns what it trained on. The run's own files change only once nothing can refuse it."""
    saved = run_to_resume(config)
    if saved:
        require_same(config, saved, {"loss": loss_identity(loss)})
    bundle = _first_weights(config, execution, saved)
    execution = execution_for(config, bundle.config)
    recipe = recipe_for(config, Transformer(bundle.config, bundle.drafter, execution), loss)
    dry_run.require_room(dry_run.measure(config, recipe))
    with undone_if_refused(config.prepared_folder):
        inputs = inputs_of(config, bundle, saved)
        corpus = _corpus(config, Model.of(bundle, execution), inputs, has_moved_on(config, saved), progress)
        run = Run(config, bundle, recipe, corpus)

    base, drafter = None if config.trains_base else bundle.base, bundle.drafter
    described = dataclasses.replace(bundle, base=base, drafter=None if config.objective.masking == "none" else drafter)
    kept_steps = steps_to_keep(config, saved)
    training = {"settings": settings_of(config), "inputs": inputs._asdict(), "kept_steps": kept_steps}
    hosts.on_leader(lambda: write_description(config.folder, described, loss=loss_identity(loss), **training))
    run.finish(progress, kept_steps)
    if not config.trains_base:
        trained = run.drafter()
        hosts.on_leader(lambda: write_drafter(config.folder / DRAFTER_FILE, trained))
    return corpus


def _first_weights(config: TrainConfig, execution: Execution, saved: Description | None) -> Bundle:
    if config.init_from and saved:  # what it first started from may be gone by now
        return starting_model(dataclasses.replace(config, init_from=config.output_dir), execution.dtype)
    if saved and saved["drafter"]:  # the checkpoint's drafter stands, whatever the defaults and head_from hold now
        drafter = DrafterChoices(**vars(drafter_config(saved["drafter"])))
        config = dataclasses.replace(config, drafter=drafter, head_from=None)
    revision = inputs.revision if (inputs := recorded_inputs(saved)) else None
    if not (config.init_from or saved):
        dry_run.require_room_to_load(recipe_for(config, transformer_for(config, *starting_shapes(config))))
    return starting_model(config, execution.dtype, revision)


def _corpus(config: TrainConfig, model: Model, inputs: Inputs, has_moved_on: bool, progress: Progress) -> Corpus:
    """Only the model that the run started from writes missing responses: `model` if it can, or else a new copy."""
    # Processes answer different prompts, so each needs a model on its own devices. FSDP needs another split too, or
    # decoding would gather every weight.
    can_decode = jax.process_count() == 1 and jax.sharding.get_abstract_mesh().shape.get(FSDP_AXIS, 1) == 1
    if can_decode and not has_moved_on:
        return open_corpus(config, model, inputs.responder, progress)
    load = functools.cache(lambda: responding_model(config, inputs.revision))

    def load_responder() -> Model:
        cause = f"responses are missing from {config.responses_file}, and only the run's first weights may write them"
        try:
            responder, bundle = load()
        except InputError as error:
            raise InputError(f"{cause}: {error}") from None
        is_same = is_responder(config, bundle, inputs.responder)
        require(is_same, f"{cause}: {config.init_from or config.model} has changed since")
        return responder

    def load_together() -> None:
        """Orbax numbers each process's reads and writes, and a later save hangs unless all have read as often."""
        if jax.process_count() > 1 and config.init_from:
            with contextlib.suppress(InputError):  # which matters only if a response turns out to be missing
                load()

    with jax.set_mesh(None):
        return open_corpus(config, model, inputs.responder, progress, load_responder, on_prompts=load_together)


class Run:
    """A trainer with a log, evaluations and checkpoints, from the newest on. It takes over `bundle`'s arrays."""

    def __init__(self, config: TrainConfig, bundle: Bundle, recipe: Recipe, corpus: Corpus) -> None:
        self._config, self._corpus, self._bundle = config, corpus, dataclasses.replace(bundle, params={})
        self._execution = dataclasses.replace(recipe.model.execution, scan=False, remat=False)
        self._batches = corpus.batches(hosts.own_rows(config.batch_size))
        on_devices = map(functools.partial(hosts.whole_batch, batch_size=config.batch_size), self._batches)
        self._trainer = trainer = Trainer(recipe, into_stacks(bundle.params, bundle.config), on_devices, config.seed)
        if step := max(saved_steps(config.folder), default=0):
            shapes = jax.eval_shape(lambda state: state, trainer.state)
            release(trainer.state)
            trainer.state, place_in_data = restore(config.folder, step, shapes)
            self._batches.set_state(place_in_data)

    def drafter(self) -> Bundle:
        """The drafter as trained so far, on the host, without the base model's weights."""
        weights = unstack_layers({"drafter": jax.device_get(self._trainer.state.trained["drafter"])})
        return dataclasses.replace(self._bundle, params=weights)

    def finish(self, progress: Progress, kept_steps: Sequence[int] = ()) -> None:
        config, folder, step, interruption = self._config, self._config.folder, int(self._trainer.state.step), 0
        periods = config.log_every, config.save_every, config.evaluation.every
        task = progress.add_task("training", total=config.steps, completed=step, note="")

        def may_go_on() -> bool:
            nonlocal interruption
            progress.advance(task)
            interruption = pending_signal()
            return not interruption

        with (
            held_signals() as pending_signal,
            metrics_log(folder, step, config) as log,
            Checkpoints(folder, config, kept_steps) as checkpoints,
        ):
            while step < config.steps and not interruption:
                stop = min(config.steps, *(step + period - step % period for period in periods))
                record = self._train(step, stop, may_go_on)
                step = record["step"]
                _, saves, evaluates = (step % period == 0 or step == config.steps for period in periods)
                if evaluates and self._corpus.held_out and not interruption:
                    record |= self._evaluate()
                log(record)  # before the checkpoint, which a resumed run's log is cut back to
                progress.update(task, note=f"loss {record['loss']:.2f}")
                if evaluates or not (progress.console.is_terminal or progress.console.is_jupyter):
                    progress.console.print(f"step {step}  {summary(record)}", soft_wrap=True)
                if saves or interruption:
                    checkpoints.save(step, self._trainer.state, self._batches.get_state())
                else:
                    checkpoints.check()
        if interruption:
            progress.console.print(f"{signal.Signals(interruption).name}: saved step {step}. The same command resumes.")
            obey(interruption)

    def _train(self, start: int, stop: int, may_go_on: Callable[[], bool]) -> dict[str, Any]:
        """Take these steps, or fewer if interrupted, and return their line of the log."""
        started = time.perf_counter()
        record = self._trainer.train(stop - start, may_go_on)
        seconds, flops = (time.perf_counter() - started) / (record["step"] - start), record.pop("flops", None)
        return record | speeds(self._config, record["step"], seconds, flops, self._execution.dtype)

    def _evaluate(self) -> dict[str, Any]:
        config, trainer, batches = self._config, self._trainer, self._corpus.held_out_batches()
        on_devices = (hosts.padded_batch(batch, config.batch_size) for batch in batches)
        means = trainer.evaluate(on_devices, [int(batch.loss_mask.sum()) for batch in batches])
        record = {f"held_out_{name}": value for name, value in means.items()}
        if config.evaluation.prompts and jax.process_count() == 1:  # the decoder's loop runs in one process
            # Decoding needs an array for each layer. The stacks give way to those, and are then made again.
            params = out_of_stacks(trainer.weights)
            record["tokens_per_forward"] = self._tokens_per_pass(params)
            trained, trainer.frozen = trainer.recipe.split(into_stacks(params, self._bundle.config))
            trainer.state = trainer.state._replace(trained=trained)
        return record

    def _tokens_per_pass(self, params: Params) -> float:
        model = Model.of(dataclasses.replace(self._bundle, params=params), self._execution).on_cpu_kernels()
        prompts, rows = self._corpus.held_out_prompts(), fixed_rows(model.transformer.drafter)
        return tokens_per_forward(decode_held_out(model, prompts, self._config.evaluation, rows=rows))


# The real decoder, on held-out prompts.


def decode_held_out(
    model: Model, prompts: Sequence[list[int]], config: EvaluationConfig, **options: Any
) -> list[Result]:
    return model.generate(prompts[: config.prompts], max_new_tokens=config.new_tokens, batch_size=1, **options)


def comparison(model: Model, prompts: Sequence[list[int]], config: EvaluationConfig) -> str:
    """A table of plain decoding against drafted decoding."""
    plain, drafted = decode_held_out(model, prompts, config, method="ar"), decode_held_out(model, prompts, config)
    same = sum(a.token_ids == b.token_ids for a, b in zip(plain, drafted, strict=True))
    rows = [
        f"{name:<10}{tokens_per_second(results):>10.1f}{tokens_per_forward(results):>8.2f}"
        for name, results in (("ar", plain), ("adaptive", drafted))
    ]
    speed_up, dtype = tokens_per_second(drafted) / tokens_per_second(plain), model.transformer.execution.dtype
    verdict = f"Speed-up {speed_up:.2f}x. Outputs match in {dtype} on {same} of {len(plain)} unseen prompts."
    return "\n".join([f"{'method':<10}{'tokens/s':>10}{'T/NFE':>8}", *rows, verdict])
