"""A training run's folder: what it is a run of, its tokenizer, and its Orbax checkpoints."""

import contextlib
import dataclasses
import gc
import logging
import re
import shutil
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from tidar_jax.config.errors import InputError, require
from tidar_jax.config.folders import RUN_FILE
from tidar_jax.config.model import ModelConfig, RopeConfig
from tidar_jax.model.weights import Params, out_of_stacks, shapes_in, shapes_on_mesh, unstack_layers
from tidar_jax.ops.sharding import has_mesh
from tidar_jax.storage.drafter_file import drafter_config, drafter_header
from tidar_jax.storage.hub import faults_in, require_version
from tidar_jax.storage.pretrained import Bundle
from tidar_jax.text.files import read_json, write_json
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.text.tokenizer_files import TOKENIZER_FILES

FORMAT_VERSION = 3  # 2 has no `head_vocab`. 1 also has no `inputs` or `kept_steps`, and only a sampled fingerprint
CHECKPOINTS, TOKENIZER_FOLDER = "checkpoints", "tokenizer"

Description = dict[str, Any]  # what run.json holds


def write_description(folder: Path, bundle: Bundle, **training: Any) -> None:
    """`bundle.base` is None where the checkpoints hold every weight. `training` is what resuming needs."""
    described = {**drafter_header(bundle), "format_version": FORMAT_VERSION, "model": dataclasses.asdict(bundle.config)}
    write_json(folder / RUN_FILE, described | training)  # first, since it proves that the rest is ours
    _copy_tokenizer(bundle.tokenizer.folder, folder / TOKENIZER_FOLDER)


def _copy_tokenizer(source: Path, copy: Path) -> None:
    """File by file, each whole or not at all. An earlier attempt may have left another model's."""
    for name in TOKENIZER_FILES:
        if (source / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, copy / "unfinished").replace(copy / name)
        else:
            (copy / name).unlink(missing_ok=True)


def read_description(folder: Path) -> Description:
    description = read_json(folder / RUN_FILE)
    require_version(folder / RUN_FILE, description, FORMAT_VERSION)
    return description


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder.resolve() / CHECKPOINTS / str(step)


def saved_steps(folder: Path) -> list[int]:
    # Orbax gives a checkpoint its bare number only once it is whole.
    return sorted(int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdigit())


def read_run(folder: Path, dtype: str, step: int | None = None) -> Bundle:
    """A run whose checkpoints hold every weight."""
    description = read_description(folder)
    with faults_in(folder / RUN_FILE):
        fields = description["model"]
        rope, full_layers = RopeConfig(**fields["rope"]), tuple(fields.get("full_layers", ()))
        config = ModelConfig(**{**fields, "rope": rope, "full_layers": full_layers})
    drafter, params = description["drafter"], read_checkpoint(folder, dtype, step)
    layers = sum(name.startswith("layer_") for name in params["params"])
    fits = (layers, params["params"]["embedding"].shape) == (config.layers, (config.vocab_size, config.width))
    require(fits, f"{folder / RUN_FILE} describes another model than its checkpoint holds")
    return Bundle(
        config=config,
        params=params if drafter else {"params": params["params"]},  # a causal run never trained its masks
        tokenizer=Tokenizer(folder / TOKENIZER_FOLDER),
        drafter=drafter_config(drafter) if drafter else None,
        template_args=description["template_args"],
    )


def read_checkpoint(folder: Path, dtype: str, step: int | None = None) -> Params:
    """The trained weights, newest unless `step` says, with the base model's matrices in `dtype`."""
    steps = saved_steps(folder)
    require(steps, f"{folder} has no checkpoint yet")
    require(step is None or step in steps, f"{folder} has no checkpoint at step {step}; it has {steps}")
    path = checkpoint_path(folder, steps[-1] if step is None else step)
    with reading(path):
        saved: Any = ocp.metadata(path, checkpointable_name="weights").metadata
        require(saved, "it lists no weights")
        stacked = read_part(path, "weights", shapes_in(dtype, saved))
    return out_of_stacks(stacked) if has_mesh() else unstack_layers(stacked)  # on the host, layers are views


def read_part(checkpoint: Path, name: str, shapes: Any) -> Any:
    """Straight into the mesh's shards, or with no mesh onto the host. The devices that saved it do not matter."""
    on_host = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
    return ocp.load(checkpoint, shapes_on_mesh(on_host) if has_mesh() else on_host, checkpointable_name=name)


def reading(checkpoint: Path) -> AbstractContextManager[None]:
    return explained(f"{checkpoint} cannot be read", "If it is damaged, delete it to use the one before")


# A failure in Orbax or TensorStore as one message. They raise many types, and log each from every thread involved.


# Each of these errors also reaches the caller, or follows from one that does.
_ECHOES = {"absl": r"_SignalingThread\.run\(\) raised|background save thread|Save Finalize thread", "asyncio": "OCDBT"}
_LAST_ECHO_SECONDS = 0.3  # for reads that are still under way, which nothing can wait for


@contextlib.contextmanager
def explained(failure: str, advice: str) -> Iterator[None]:
    with without_echoes():
        try:
            yield
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            cause = re.sub(r':? "[^"]*"| \[.*', "", first_line)  # without inner files and source locations
            # Failed tasks report themselves when they are collected, which must be now, while that is silenced.
            time.sleep(_LAST_ECHO_SECONDS)
            traceback.clear_frames(error.__traceback__)
            error.__cause__ = error.__context__ = None
            gc.collect()
            raise InputError(f"{failure}: {cause[:200]}. {advice}") from error


@contextlib.contextmanager
def without_echoes() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or not re.search(_ECHOES[record.name], record.getMessage())

    def hook(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":  # from a read that was under way when another failed
            report(event)

    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, _ECHOES):
            logger.addFilter(is_news)
            undo.callback(logger.removeFilter, is_news)
        report, sys.unraisablehook = sys.unraisablehook, hook
        undo.callback(setattr, sys, "unraisablehook", report)
        yield
