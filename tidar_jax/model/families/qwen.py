"""Qwen2, which Qwen2.5 is too, and Qwen3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tidar_jax.config.model import ModelConfig
from tidar_jax.model.families.llama import Fields, Llama, layer_types, sliding_window, window_fields


class Qwen2(Llama):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    has_windows = True
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096}

    def parts(self, fields: Fields) -> Fields:
        window = fields.get("sliding_window") if fields.get("use_sliding_window") else None
        types = layer_types(fields | {"use_sliding_window": window is not None})
        return {"qkv_bias": True} | sliding_window(window, types)  # always a bias, and no field says so

    def written(self, config: ModelConfig, fields: Fields) -> Fields:
        return fields | window_fields(config) | {"use_sliding_window": config.window > 0}


class Qwen3(Qwen2):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def parts(self, fields: Fields) -> Fields:
        bias = fields.get("attention_bias", False)
        return super().parts(fields) | {"qkv_bias": bias, "out_bias": bias, "qk_norm": True}
