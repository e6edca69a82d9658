"""A drafter as one safetensors file. An adapter's names its base model; any other lies beside its model."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from tidar_jax.config.errors import require
from tidar_jax.config.model import DrafterConfig
from tidar_jax.model.transformer import plain_shapes
from tidar_jax.model.weights import Params, place, unstack_layers
from tidar_jax.storage.hub import OUR_KEY, faults_in, require_version
from tidar_jax.storage.pretrained import Base, Bundle, open_tensors, read_base, save_tensors

FORMAT_VERSION = 3  # 2 has no `head_vocab`. 1 also has only a sampled fingerprint of the base model, and no revision


class SavedDrafter(NamedTuple):
    """A drafter without its model. `header` has the entries of `drafter_header`."""

    source: Path
    header: dict[str, Any]
    weights: Params


def drafter_header(bundle: Bundle) -> dict[str, Any]:
    base, drafter = (dataclasses.asdict(part) if part else None for part in (bundle.base, bundle.drafter))
    return {"base": base, "drafter": drafter, "template_args": bundle.template_args}


def write_drafter(path: Path, bundle: Bundle, dtype: str = "float32") -> None:
    save_drafter(path, drafter_header(bundle), bundle.params["drafter"], dtype)


def save_drafter(path: Path, header: dict[str, Any], weights: Params, dtype: str) -> None:
    # A run's header also holds its settings, which are not for publishing.
    kept = {"format_version": FORMAT_VERSION} | {name: header[name] for name in ("base", "drafter", "template_args")}
    tensors = {name: np.asarray(weight, dtype) for name, weight in flatten_dict(weights, sep="/").items()}
    save_tensors(path, tensors, {OUR_KEY: json.dumps(kept)})


def read_header(path: Path) -> dict[str, Any]:
    metadata = open_tensors(path).metadata() or {}
    require(OUR_KEY in metadata, f"{path} is not a drafter; for a Hugging Face model, give its folder")
    with faults_in(path):
        header = json.loads(metadata[OUR_KEY])
    require_version(path, header, FORMAT_VERSION)
    with faults_in(path):
        require_whole_header(header)
    return header


def read_drafter(path: Path) -> SavedDrafter:
    header, file = read_header(path), open_tensors(path)
    with faults_in(path):
        weights = {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
        return SavedDrafter(path, header, place(unflatten_dict(weights, sep="/")))


def require_whole_header(header: dict[str, Any]) -> None:
    """Raises what `faults_in` reports."""
    drafter_config(header["drafter"])
    require(isinstance(header["template_args"], dict), "template_args must be an object")
    if header["base"]:
        fields = dataclasses.astuple(Base(**header["base"]))
        require(fields[0] and all(isinstance(field, str | None) for field in fields), "base must hold only text")


def attach(source: Path, header: dict[str, Any], weights: Params, dtype: str | None, base: str | None) -> Bundle:
    """Put an adapter on the base model that `header` names, which is looked for at `base` if that is given."""
    trained_on = Base(**header["base"])
    name = base or trained_on.name
    bundle = read_base(name, dtype, trained_on.revision if name == trained_on.name else None)
    assert bundle.base
    require(
        bundle.base.has(trained_on.fingerprint),
        f"{source} was trained on {trained_on.name} (fingerprint {trained_on.fingerprint}), "
        f"and does not fit {bundle.base.name} (fingerprint {bundle.base.fingerprint})",
    )
    return with_drafter(bundle, SavedDrafter(source, header, weights))


def with_drafter(bundle: Bundle, saved: SavedDrafter) -> Bundle:
    drafter, weights = drafter_config(saved.header["drafter"]), saved.weights
    wanted = plain_shapes(bundle.config, drafter)["drafter"]
    views = jax.tree.map(lambda x: np.broadcast_to(0, x.shape), wanted)  # which unstack with no tracing and no memory
    shapes = {name: x.shape for name, x in flatten_dict(unstack_layers({"drafter": views})["drafter"]).items()}
    fits = shapes == {name: np.shape(x) for name, x in flatten_dict(weights).items()}
    require(fits, f"the tensors in {saved.source} do not fit its settings and its model's shape")
    params = {**bundle.params, "drafter": weights}
    return dataclasses.replace(bundle, params=params, drafter=drafter, template_args=saved.header["template_args"])


def drafter_config(fields: dict[str, Any]) -> DrafterConfig:
    return DrafterConfig(**{"head_vocab": 0, **fields, "lora_targets": tuple(fields["lora_targets"])})
