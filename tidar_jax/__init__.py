"""Speculative decoding by TiDAR, in JAX: a language model that drafts and verifies in the same forward pass."""

import importlib
from typing import TYPE_CHECKING, Any

from tidar_jax.config.errors import InputError as InputError

# Imported on first use, so that `--help` and config errors do not wait for JAX.
_PUBLIC = {
    "api": ["Model", "load"],
    "config.decoding": ["GenerationConfig"],
    "config.model": ["DrafterConfig"],
    "config.training": ["ObjectiveConfig", "TrainConfig"],
    "data.batches": ["Batch", "batches"],
    "decoding.drafters": ["DraftContext", "Drafter", "LookupDrafter"],
    "decoding.engine": ["Engine"],
    "decoding.methods": ["Layout", "Method"],
    "decoding.requests": ["Result", "passes_html"],
    "decoding.state": ["Draft"],
    "decoding.step": ["prefill", "step"],
    "model.transformer": ["CLEAN"],
    "storage.export": ["export"],
    "training.losses": ["AdapterLoss", "FullLoss"],
    "training.masking": ["Blocks", "Examples", "clean_keys", "mask_rows"],
    "training.run": ["train"],
    "training.trainer": ["Loss", "Recipe", "Trainer", "train_step"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = ["InputError", *_HOMES]

if TYPE_CHECKING:
    from tidar_jax.api import Model as Model
    from tidar_jax.api import load as load
    from tidar_jax.config.decoding import GenerationConfig as GenerationConfig
    from tidar_jax.config.model import DrafterConfig as DrafterConfig
    from tidar_jax.config.training import ObjectiveConfig as ObjectiveConfig
    from tidar_jax.config.training import TrainConfig as TrainConfig
    from tidar_jax.data.batches import Batch as Batch
    from tidar_jax.data.batches import batches as batches
    from tidar_jax.decoding.drafters import DraftContext as DraftContext
    from tidar_jax.decoding.drafters import Drafter as Drafter
    from tidar_jax.decoding.drafters import LookupDrafter as LookupDrafter
    from tidar_jax.decoding.engine import Engine as Engine
    from tidar_jax.decoding.methods import Layout as Layout
    from tidar_jax.decoding.methods import Method as Method
    from tidar_jax.decoding.requests import Result as Result
    from tidar_jax.decoding.requests import passes_html as passes_html
    from tidar_jax.decoding.state import Draft as Draft
    from tidar_jax.decoding.step import prefill as prefill
    from tidar_jax.decoding.step import step as step
    from tidar_jax.model.transformer import CLEAN as CLEAN
    from tidar_jax.storage.export import export as export
    from tidar_jax.training.losses import AdapterLoss as AdapterLoss
    from tidar_jax.training.losses import FullLoss as FullLoss
    from tidar_jax.training.masking import Blocks as Blocks
    from tidar_jax.training.masking import Examples as Examples
    from tidar_jax.training.masking import clean_keys as clean_keys
    from tidar_jax.training.masking import mask_rows as mask_rows
    from tidar_jax.training.run import train as train
    from tidar_jax.training.trainer import Loss as Loss
    from tidar_jax.training.trainer import Recipe as Recipe
    from tidar_jax.training.trainer import Trainer as Trainer
    from tidar_jax.training.trainer import train_step as train_step


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
