"""A training run's folder: what it is a run of, its tokenizer, and its Orbax checkpoints."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from tidar_jax.config.errors import InputError, require
from tidar_jax.config.model import ModelConfig, RopeConfig
from tidar_jax.model.layers import Params
from tidar_jax.model.transformer import unstack_layers
from tidar_jax.storage.bundle import Bundle
from tidar_jax.storage.drafter_file import attach, drafter_config, drafter_header, require_version
from tidar_jax.storage.open import RUN_FILE
from tidar_jax.text.files import read_json
from tidar_jax.text.tokenizer import TOKENIZER_FILES, Tokenizer

FORMAT_VERSION = 1


def write_description(folder: Path, bundle: Bundle, settings: dict[str, Any]) -> None:
    """`bundle.base` is None where the checkpoints hold every weight."""
    (folder / "tokenizer").mkdir(exist_ok=True)
    for name in TOKENIZER_FILES:
        if (source := bundle.tokenizer.folder / name).exists():
            shutil.copyfile(source, folder / "tokenizer" / name)
        else:  # left by an attempt with another model, which ended before its first checkpoint
            (folder / "tokenizer" / name).unlink(missing_ok=True)
    description = {
        **drafter_header(bundle),
        "format_version": FORMAT_VERSION,
        "model": dataclasses.asdict(bundle.config),
    }
    unfinished = folder / f"{RUN_FILE}.unfinished"
    unfinished.write_text(json.dumps({**description, "settings": settings}, indent=2), encoding="utf-8")
    unfinished.replace(folder / RUN_FILE)


def read_description(folder: Path) -> dict[str, Any]:
    description = read_json(folder / RUN_FILE)
    require_version(folder / RUN_FILE, description, FORMAT_VERSION)
    return description


def checkpointer(folder: Path, keep: int) -> ocp.training.Checkpointer:
    """Each checkpoint has the parts `weights` and `optimizer`, and the place in the data as its metadata."""
    policy = ocp.training.preservation_policies.LatestN(keep)
    return ocp.training.Checkpointer(
        folder.resolve() / "checkpoints", preservation_policy=policy, cleanup_tmp_directories=True
    )


def saved_steps(folder: Path) -> list[int]:
    # Orbax gives a checkpoint its bare number only once it is whole.
    return sorted(int(path.name) for path in (folder / "checkpoints").glob("*") if path.name.isdigit())


def read_run(folder: Path, dtype: str, step: int | None = None, base: str | None = None) -> Bundle:
    description = read_description(folder)
    steps = saved_steps(folder)
    require(steps, f"{folder} has no checkpoint yet")
    require(step is None or step in steps, f"{folder} has no checkpoint at step {step}; it has {steps}")
    weights = _read_weights(folder.resolve() / "checkpoints" / str(steps[-1] if step is None else step))
    if description["base"]:
        return attach(folder, description, jax.device_put(weights["drafter"]), dtype, base)
    require(base is None, f"base says where an adapter's base model is, and {folder} holds a whole model")
    weights["params"] = jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 2 else x, weights["params"])
    model = description["model"]
    return Bundle(
        config=ModelConfig(**{**model, "rope": RopeConfig(**model["rope"])}),
        params=jax.device_put(weights),
        tokenizer=Tokenizer(folder / "tokenizer"),
        drafter=drafter_config(description["drafter"]),
        template_args=description["template_args"],
    )


def _read_weights(checkpoint: Path) -> Params:
    """On the host, so that the devices it was saved from do not matter."""
    try:
        saved = ocp.metadata(checkpoint, checkpointable_name="weights").metadata
        on_host = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), saved)
        return unstack_layers(ocp.load(checkpoint, on_host, checkpointable_name="weights"))
    except Exception as error:  # damage surfaces as any of many types, from Orbax or TensorStore
        raise InputError(f"{checkpoint} cannot be read: {str(error).splitlines()[0][:200]}") from error
