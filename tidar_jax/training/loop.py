"""`train`: from a config to a run's folder."""

import dataclasses
import math
import time
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from rich.progress import Progress

from tidar_jax.api import Model, load
from tidar_jax.config.errors import require
from tidar_jax.config.parsing import train_config
from tidar_jax.config.training import TrainConfig
from tidar_jax.data.batches import batches
from tidar_jax.data.documents import Document, read_examples
from tidar_jax.data.responses import digest
from tidar_jax.model.device import choose_execution, keep_compilations, training_dtype
from tidar_jax.model.execution import Execution
from tidar_jax.model.transformer import Transformer, stack_layers, unstack_layers
from tidar_jax.storage import drafter_file
from tidar_jax.storage.bundle import Bundle
from tidar_jax.storage.run import checkpointer, write_description
from tidar_jax.training import evaluation
from tidar_jax.training.folder import claim, require_same_run, settings_of
from tidar_jax.training.metrics import MetricsFile, average, progress_display, summary
from tidar_jax.training.objective import Metrics, Objective
from tidar_jax.training.setup import starting_model, write_documents
from tidar_jax.training.step import TrainState, learning_rate, make_optimizer, train_step


def train(config: TrainConfig | Mapping[str, Any] | str | PathLike[str]) -> Path:
    """Train, or resume, the run that a config, a mapping or a YAML file describes. Returns its folder."""
    config = train_config(config)
    folder, settings = Path(config.output_dir).expanduser(), settings_of(config)
    execution = choose_execution(training_dtype(config.dtype))
    keep_compilations()
    with claim(folder):
        require_same_run(folder, settings)
        bundle = starting_model(config, execution.dtype)
        model = Model.of(bundle, execution)
        examples = read_examples(model, config.data, config.seed, can_respond=not config.architecture)
        identity = bundle.base.fingerprint if bundle.base else config.model
        settings["fingerprint of model and data"] = digest([identity, examples])
        require_same_run(folder, settings)
        write_description(
            folder, bundle if config.recipe == "adapter" else dataclasses.replace(bundle, base=None), settings
        )

        with progress_display() as progress:
            documents = write_documents(config, model, identity, examples, progress)
            count = min(config.evaluation.held_out, len(documents) // 2)
            trainer = Trainer(config, bundle, execution, documents[count:], documents[:count])
            del bundle, model  # the trainer has its own, stacked, copy of the weights
            trainer.run(folder, progress)
        if config.recipe == "adapter":
            drafter_file.write_drafter(folder / drafter_file.FILE_NAME, trainer.bundle())
    if config.evaluation.compare and count:
        del trainer
        print(evaluation.comparison(load(folder, dtype="float32"), documents[:count], config.evaluation))
    return folder


class Trainer:
    def __init__(
        self,
        config: TrainConfig,
        bundle: Bundle,
        execution: Execution,
        documents: list[Document],
        held_out: list[Document],
    ) -> None:
        self._config, self._execution, self._held_out = config, execution, held_out
        self._bundle = dataclasses.replace(bundle, params={})
        scanned = Transformer(
            bundle.config, bundle.drafter, dataclasses.replace(execution, scan=True, remat=config.remat)
        )
        self._objective = Objective(scanned, config.recipe, config.objective, config.mask_rows)
        self._optimizer = make_optimizer(config)
        trained = stack_layers(bundle.params)
        self._frozen = {"params": trained.pop("params")} if config.recipe == "adapter" else {}
        self._state = TrainState(jnp.int32(0), trained, self._optimizer.init(trained))
        self._batches = iter(batches(documents, config.data.sequence_length, config.batch_size, config.seed))

    def bundle(self) -> Bundle:
        """The model as trained so far."""
        return dataclasses.replace(self._bundle, params=unstack_layers(self._frozen | self._state.trained))

    def run(self, folder: Path, progress: Progress) -> None:
        config, key = self._config, jax.random.key(self._config.seed)
        with checkpointer(folder, config.keep_checkpoints) as checkpoints:
            if checkpoints.latest:
                self._restore(checkpoints)
            done = int(self._state.step)
            require(done <= config.steps, f"{folder} is already at step {done}, beyond steps ({config.steps})")
            log = MetricsFile(folder / "metrics.jsonl", done)
            task = progress.add_task("training", total=config.steps, completed=done, note="")
            window: list[Metrics] = []
            started = time.perf_counter()
            for step in range(done + 1, config.steps + 1):
                batch = next(self._batches)
                self._state, metrics = train_step(
                    self._objective, self._optimizer, self._state, self._frozen, batch, key
                )
                jax.block_until_ready(window[-1:])  # stay one step ahead of the device, and no more
                window.append(metrics)
                progress.advance(task)
                logs, saves, evaluates = (
                    step % every == 0 or step == config.steps
                    for every in (config.log_every, config.save_every, config.evaluation.every)
                )
                if logs or saves or evaluates:
                    record = self._record(step, window, started) | (self._evaluate() if evaluates else {})
                    log.write(record)
                    progress.update(task, note=f"loss {record['loss']:.2f}")
                    if evaluates or not progress.console.is_terminal:
                        progress.console.print(f"step {step}  {summary(record)}", soft_wrap=True)
                    if saves:
                        position = {"data": self._batches.get_state()}
                        checkpoints.save_checkpointables_async(step, self._checkpoint(), custom_metadata=position)
                    window, started = [], time.perf_counter()

    def _record(self, step: int, window: list[Metrics], started: float) -> dict[str, Any]:
        """The mean of the steps since the last record."""
        config, means = self._config, average(window)
        require(
            math.isfinite(means["loss"] + means["gradient_norm"]),
            f"the loss stopped being finite by step {step}; earlier checkpoints are intact. Try a lower learning rate",
        )
        speed = len(window) * config.batch_size * config.data.sequence_length / (time.perf_counter() - started)
        return {
            "step": step,
            **means,
            "learning_rate": float(learning_rate(config)(step - 1)),
            "tokens_per_second": speed,
        }  # type: ignore[arg-type]

    def _evaluate(self) -> dict[str, Any]:
        config = self._config
        held_out = (
            list(batches(self._held_out, config.data.sequence_length, config.batch_size, None))
            if self._held_out
            else []
        )
        record = evaluation.held_out_metrics(self._objective, self._state.trained, self._frozen, held_out)
        if self._held_out and config.evaluation.prompts:
            results = evaluation.decode_held_out(
                Model.of(self.bundle(), self._execution), self._held_out, config.evaluation
            )
            record["tokens_per_forward"] = evaluation.tokens_per_forward(results)
        return record

    def _checkpoint(self) -> dict[str, Any]:
        return {"weights": self._state.trained, "optimizer": {"state": self._state.optimizer}}

    def _restore(self, checkpoints: Any) -> None:
        saved = checkpoints.load_checkpointables(abstract_checkpointables=self._checkpoint())
        self._state = TrainState(jnp.int32(checkpoints.latest.step), saved["weights"], saved["optimizer"]["state"])
        self._batches.set_state(checkpoints.checkpointables_metadata().custom_metadata["data"])
