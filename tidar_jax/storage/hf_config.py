"""A Hugging Face `config.json`, read into a ModelConfig."""

import math
from pathlib import Path
from typing import Any

from tidar_jax.config.errors import InputError, require
from tidar_jax.config.model import ModelConfig, RopeConfig
from tidar_jax.text.files import read_json

MODEL_TYPES = ("llama", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    fields = {key: value for key, value in read_json(path).items() if value is not None}
    try:
        return _model_config(fields)
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _model_config(fields: dict[str, Any]) -> ModelConfig:
    kind = fields["model_type"]
    require(kind in MODEL_TYPES, f"model_type {kind!r} is not supported; use one of {', '.join(MODEL_TYPES)}")
    require(fields.get("hidden_act", "silu") == "silu", "only the hidden_act silu is supported")
    require("quantization_config" not in fields, "quantised weights are not supported")
    require(not _slides(fields), "sliding-window attention is switched on, and is not supported")
    heads, rope = fields["num_attention_heads"], _rope_config(fields)
    stretched = int(rope.original_context * rope.factor) if rope.kind == "yarn" else 0
    attention_bias = kind != "qwen2" and fields.get("attention_bias", False)
    return ModelConfig(
        vocab_size=fields["vocab_size"],
        width=fields["hidden_size"],
        mlp_width=fields["intermediate_size"],
        layers=fields["num_hidden_layers"],
        heads=heads,
        kv_heads=fields.get("num_key_value_heads", heads),
        head_dim=fields.get("head_dim", 128 if kind == "qwen3" else fields["hidden_size"] // heads),
        context=max(fields["max_position_embeddings"], stretched),
        norm_eps=fields.get("rms_norm_eps", 1e-6),
        rope=rope,
        qkv_bias=attention_bias or kind == "qwen2",  # Qwen2 always has them, and no key says so
        out_bias=attention_bias,
        mlp_bias=kind == "llama" and fields.get("mlp_bias", False),
        qk_norm=kind == "qwen3",
        tied=fields.get("tie_word_embeddings", False),
    )


def _slides(fields: dict[str, Any]) -> bool:
    if "layer_types" in fields:
        return any(layer != "full_attention" for layer in fields["layer_types"])
    some_layer_slides = fields.get("max_window_layers", 28) < fields["num_hidden_layers"]
    return fields.get("use_sliding_window", False) and some_layer_slides


def _rope_config(fields: dict[str, Any]) -> RopeConfig:
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 joins them as rope_parameters.
    given = fields.get("rope_scaling") or fields.get("rope_parameters", {})
    rope = fields | {key: value for key, value in given.items() if value is not None}
    kind, theta = rope.get("rope_type", rope.get("type", "default")), float(rope.get("rope_theta", 10_000))
    require(kind in ROPE_TYPES, f"the RoPE type {kind!r} is not supported; use one of {', '.join(ROPE_TYPES)}")
    require(rope.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor is not supported")
    if kind == "default":
        return RopeConfig(theta=theta)
    tuning = ("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate")
    return RopeConfig(
        kind=kind,
        theta=theta,
        factor=rope["factor"],
        original_context=rope.get("original_max_position_embeddings", rope["max_position_embeddings"]),
        amplitude=_yarn_amplitude(rope) if kind == "yarn" else 1.0,
        **{name: rope[name] for name in tuning if name in rope},
    )


def _yarn_amplitude(rope: dict[str, Any]) -> float:
    def grown(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return grown(rope["mscale"]) / grown(rope["mscale_all_dim"])
    return grown(1)
