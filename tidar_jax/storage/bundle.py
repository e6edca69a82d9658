"""A model as it comes out of storage."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidar_jax.config.model import DrafterConfig, ModelConfig
from tidar_jax.model.layers import Params
from tidar_jax.storage.hf_config import read_config
from tidar_jax.storage.hf_weights import read_weights
from tidar_jax.storage.hub import local_folder
from tidar_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Base:
    """The Hugging Face model that a drafter was trained on: where to find it, and how to recognise it."""

    name: str
    fingerprint: str


@dataclass(frozen=True)
class Bundle:
    config: ModelConfig
    params: Params
    tokenizer: Tokenizer
    base: Base | None = None
    drafter: DrafterConfig | None = None
    template_args: dict[str, Any] = field(default_factory=dict)


def read_base(name: str, dtype: str) -> Bundle:
    """A Hugging Face model, from a folder or the hub."""
    folder = local_folder(name)
    config, tokenizer = read_config(folder), Tokenizer(folder)
    weights, fingerprint = read_weights(folder, config, dtype)
    lasting_name = str(folder.resolve()) if folder == Path(name).expanduser() else name
    return Bundle(config, {"params": weights}, tokenizer, Base(lasting_name, fingerprint))
