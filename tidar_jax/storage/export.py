"""`export`: a model as a folder to keep or publish."""

import contextlib
import dataclasses
import json
import math
from os import PathLike
from pathlib import Path

import jax

from tidar_jax.config.errors import InputError, require, require_choice
from tidar_jax.config.folders import Output
from tidar_jax.config.model import ModelConfig, RopeConfig, StoredDType
from tidar_jax.model.families import FAMILIES
from tidar_jax.model.families.llama import Fields
from tidar_jax.storage.drafter_file import SavedDrafter, attach, drafter_header, save_drafter, write_drafter
from tidar_jax.storage.hf_config import EXPORT_VERSION, ROPE_TUNING, model_config
from tidar_jax.storage.hub import DRAFTER_FILE, OUR_KEY, faults_in, read_fields
from tidar_jax.storage.open import open_saved
from tidar_jax.storage.pretrained import Bundle, write_weights


def export(
    model: str | PathLike[str],
    output_dir: str | PathLike[str],
    *,
    dtype: StoredDType | None = None,
    step: int | None = None,
    base: str | None = None,
) -> Path:
    """Write a whole model as a Hugging Face folder, or an adapter as one file that names its base.

    Args:
        model: A training run's folder, or anything else that `load` opens.
        output_dir: A new or empty folder. It is returned, and `load` opens it.
        dtype: Of the weights. Left out, nothing is rounded: a run's are float32.
        step: Which of a run's checkpoints. Left out, the newest.
        base: The hub id or folder that an adapter is to name as its base. Left out, the one it was trained with.
    """
    if dtype is not None:
        require_choice("dtype", dtype, StoredDType)
    require(str(model) and str(output_dir), "model and output_dir must not be empty")
    output = Output("export", output_dir)
    with jax.default_device("cpu"):  # the model need not fit on an accelerator
        saved = open_saved(str(model), dtype, step, base)
        if isinstance(saved, Bundle):
            write_model(output, saved)
        else:
            _write_adapter(output, saved, dtype or "float32", base)
    return output.folder


def write_model(output: Output, bundle: Bundle) -> None:
    config = exported_config(bundle)
    with output.staged(last="config.json") as staging:  # nothing opens until that file is there
        write_weights(staging, bundle.config, bundle.params["params"], FAMILIES[config["model_type"]])
        if bundle.drafter:
            write_drafter(staging / DRAFTER_FILE, dataclasses.replace(bundle, base=None))
        bundle.tokenizer.copy_files(staging)
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _write_adapter(output: Output, adapter: SavedDrafter, dtype: str, base: str | None) -> None:
    # The base model is read only to check a new name for it.
    header = drafter_header(attach(*adapter, None, base)) if base else adapter.header
    with output.staged() as staging:
        save_drafter(staging / DRAFTER_FILE, header, adapter.weights, dtype)


# The `config.json` of an export.


_CLASSES = {kind: family.architecture for kind, family in FAMILIES.items() if family.architecture}
_OPTIONAL = (
    *("qkv_bias", "out_bias", "mlp_bias", "qk_norm", "window", "activation", "scales_embedding", "post_norms"),
    *("value_norm", "values_from_keys", "shared_layers", "per_layer_width", "layer_scale", "logit_cap"),
)


def exported_config(bundle: Bundle) -> Fields:
    """The base model's own config where it still holds, or else one written from the model's shape."""
    path = bundle.tokenizer.folder / "config.json"  # after random weights, that of the tokenizer's donor
    original = read_fields(path) if path.exists() else {}
    if _describes(path, original, bundle.config):
        fields = {name: value for name, value in original.items() if name != "auto_map"}  # no code is exported
    else:
        ends = list(bundle.tokenizer.eos_ids) or None
        text = original.get("text_config") or {}  # of a language model beside a vision tower
        tokens = {name: text.get(name, original.get(name)) for name in ("bos_token_id", "pad_token_id")}
        fields = _fields(bundle.config, (text or original).get("model_type")) | tokens | {"eos_token_id": ends}
    dtype = bundle.params["params"]["embedding"].dtype.name
    return fields | {
        "architectures": [_CLASSES[fields["model_type"]]],
        "dtype": dtype,
        "torch_dtype": dtype,
        OUR_KEY: {"format_version": EXPORT_VERSION},
    }


def _describes(path: Path, fields: Fields, config: ModelConfig) -> bool:
    with contextlib.suppress(InputError), faults_in(path):
        return fields["model_type"] in _CLASSES and model_config(fields) == config
    return False


def _fields(config: ModelConfig, preferred: str | None) -> Fields:
    """Those of the first family that has the model's parts."""
    fields: Fields = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.out_bias,
        "mlp_bias": config.mlp_bias,
        "tie_word_embeddings": config.tied,
        "sliding_window": None,
        "rope_theta": config.rope.theta,  # transformers 4's layout, which 5 also reads
        "rope_scaling": _rope_scaling(config.rope),
    }
    for kind in sorted(_CLASSES, key=lambda kind: kind != preferred):
        candidate = FAMILIES[kind].written(config, {"model_type": kind} | fields)
        with contextlib.suppress(KeyError, InputError):  # this family needs another field, or refuses one of these
            if _parts(model_config(candidate)) == _parts(config):
                return candidate
    parts = [name for name, value in _parts(config).items() if value and name not in ("each_layer", "activation")]
    raise InputError(f"transformers has no model with just these parts: {', '.join(parts)}")


def _parts(config: ModelConfig) -> Fields:
    """What one family has and another lacks, however it is spelt."""
    layers = [
        (layer._replace(rope=RopeConfig(theta=layer.rope.theta)), layer.rope.kind, config.score_dim or layer.head_dim)
        for layer in config.each_layer
    ]
    return {name: getattr(config, name) for name in _OPTIONAL} | {
        "rope.query_growth": config.rope.query_growth,
        "each_layer": layers,
    }


def _rope_scaling(rope: RopeConfig) -> Fields:
    fields: Fields = {"rope_type": rope.kind}
    if rope.kind != "default":
        fields["factor"] = float(rope.factor)
    if rope.kind in ("llama3", "yarn") or rope.query_growth:
        fields["original_max_position_embeddings"] = rope.original_context
    if rope.kind == "yarn":
        fields |= {"attention_factor": float(rope.amplitude), "mscale": 1.0, "mscale_all_dim": _mscale_all_dim(rope)}
    if rope.query_growth:
        fields["llama_4_scaling_beta"] = rope.query_growth
    return fields | {name: getattr(rope, name) for name in ROPE_TUNING[rope.kind]}


def _mscale_all_dim(rope: RopeConfig) -> float:
    """The amplitude as llama.cpp takes it: (1 + growth) / (1 + growth * mscale_all_dim)."""
    growth = 0.1 * math.log(max(rope.factor, 1))
    return round(((1 + growth) / rope.amplitude - 1) / growth, 9) if growth else 1.0
