"""Mistral, Ministral 3, and Nemotron-Labs-Diffusion, which is a Ministral 3 with a mask token."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tidar_jax.config.errors import require_range
from tidar_jax.config.model import LARGEST_BLOCK, DrafterConfig, ModelConfig
from tidar_jax.model.families.llama import FULL, SLIDING, Fields, Llama, Multimodal, layer_types, sliding_window


class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    has_windows = True
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096}

    def parts(self, fields: Fields) -> Fields:
        window = fields.get("sliding_window")
        return sliding_window(
            window, layer_types(fields, [FULL if window is None else SLIDING] * fields["num_hidden_layers"])
        )

    def written(self, config: ModelConfig, fields: Fields) -> Fields:
        return fields | {"sliding_window": config.window or None}


class Ministral3(Mistral):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {"head_dim": 128, "rms_norm_eps": 1e-5}

    def parts(self, fields: Fields) -> Fields:
        return super().parts({name: value for name, value in fields.items() if name != "layer_types"})  # never read

    def query_growth(self, rope: Fields) -> float:
        return rope["llama_4_scaling_beta"]


class Mistral3(Multimodal):
    model_type, text_type = "mistral3", "mistral"


class Nemotron(Ministral3):
    model_type = "nemotron_labs_diffusion"
    architecture = ""
    renamed: ClassVar[Mapping[str, str]] = {r"^encoder\.": "model.", r"^diffusion_head\.": "lm_head."}

    def mask_token(self, fields: Fields) -> tuple[int, DrafterConfig] | None:
        if fields.get("dlm_paradigm") == "autoregressive":
            return None
        require_range("mask_token_id", fields["mask_token_id"], 0, fields["vocab_size"] - 1)
        size = min(fields["block_size"], LARGEST_BLOCK)
        return fields["mask_token_id"], DrafterConfig(size, "bidirectional", drop_first=0, lora_rank=0, head_width=0)
