"""`train`: from a config to a run's folder."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
from rich.progress import Progress

from tidar_jax.api import Model, load
from tidar_jax.config.parsing import train_config
from tidar_jax.config.training import TrainConfig
from tidar_jax.data.corpus import Corpus, fingerprint, open_corpus
from tidar_jax.model.device import decoding_execution, keep_compilations, require_memory
from tidar_jax.model.execution import Execution
from tidar_jax.storage.bundle import Bundle
from tidar_jax.storage.drafter_file import write_drafter
from tidar_jax.storage.hub import DRAFTER_FILE
from tidar_jax.storage.run import read_description, saved_steps, write_description
from tidar_jax.training import dry_run, hosts
from tidar_jax.training.evaluation import comparison
from tidar_jax.training.folder import claim, require_same_run, settings_of
from tidar_jax.training.metrics import progress_display
from tidar_jax.training.setup import execution_for, identity_of, starting_model, starting_point, starting_shapes
from tidar_jax.training.trackers import require_trackers
from tidar_jax.training.trainer import Trainer

_IDENTITY = "fingerprint of model"


def train(config: TrainConfig | Mapping[str, Any] | str | PathLike[str]) -> Path:
    """Train, or resume, the run that a config, a mapping or a YAML file describes. Returns its folder."""
    config = train_config(config)
    folder = Path(config.output_dir).expanduser()
    require_trackers(config)
    hosts.join(config.cluster)
    keep_compilations()
    execution = execution_for(config)
    with jax.set_mesh(hosts.training_mesh(config)):
        if config.dry_run:
            size = dry_run.size_of(dry_run.compile_step(config, *starting_shapes(config), execution))
            hosts.on_leader(lambda: print(dry_run.report(config, size, execution)))
            return folder
        with contextlib.ExitStack() as claimed, progress_display() as progress:
            hosts.on_leader(lambda: claimed.enter_context(claim(folder)))
            held_out = _train_in(folder, config, execution, progress)
    if config.evaluation.compare and held_out:
        is_exact = decoding_execution().on_cpu_kernels  # in any dtype, where XLA needs float32
        print(comparison(load(folder, dtype=None if is_exact else "float32"), held_out, config.evaluation))
    return folder


def _train_in(folder: Path, config: TrainConfig, execution: Execution, progress: Progress) -> list[list[int]]:
    """Returns the prompts that were held out."""
    settings = settings_of(config)
    require_same_run(folder, settings)  # before anything slow, and again once the inputs are known
    bundle, identity = _first_weights(folder, config, execution)
    model = Model.of(bundle, execution)
    settings |= {_IDENTITY: identity, "fingerprint of data": fingerprint(config, model, identity)}
    require_same_run(folder, settings)
    assert bundle.drafter
    needed = dry_run.size_of(dry_run.compile_step(config, bundle.config, bundle.drafter, execution)).total_bytes
    require_memory(needed, "a training step", "micro_batch_size or data.sequence_length, or set remat or a mesh")
    if config.recipe == "full":
        bundle = dataclasses.replace(bundle, base=None)
    described = dataclasses.replace(bundle, drafter=None) if config.objective.masking == "none" else bundle
    hosts.on_leader(functools.partial(write_description, folder, described, settings))

    corpus = _corpus(config, model, identity, progress)
    trainer = Trainer(config, bundle, execution, corpus)
    del bundle, described, model  # the trainer has its own, stacked, copy of the weights
    trainer.run(folder, progress)
    if config.recipe == "adapter":
        trained = trainer.bundle()
        hosts.on_leader(lambda: write_drafter(folder / DRAFTER_FILE, trained))
    return corpus.held_out_prompts()


def _first_weights(folder: Path, config: TrainConfig, execution: Execution) -> tuple[Bundle, str]:
    if config.init_from and saved_steps(folder):  # what it first started from may be gone by now
        bundle = starting_model(dataclasses.replace(config, init_from=str(folder)), execution.dtype)
        return bundle, read_description(folder)["settings"][_IDENTITY]
    bundle = starting_model(config, execution.dtype)
    return bundle, identity_of(config, bundle)


def _corpus(config: TrainConfig, model: Model, identity: str, progress: Progress) -> Corpus:
    if jax.process_count() == 1:
        return open_corpus(config, model, identity, progress)
    with jax.set_mesh(None):  # processes answer different prompts, so one that has any needs a whole model of its own
        return open_corpus(config, model, identity, progress, load_whole=lambda: starting_point(config)[0])
