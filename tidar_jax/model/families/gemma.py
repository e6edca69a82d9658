"""The text models of Gemma 3, and the dense ones of Gemma 4."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tidar_jax.config.errors import require, shown
from tidar_jax.config.model import LayerConfig, ModelConfig
from tidar_jax.model.families.llama import (
    FULL,
    SLIDING,
    Fields,
    Llama,
    Multimodal,
    Shapes,
    layer_types,
    norms,
    sliding_window,
    window_fields,
)

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "silu": "silu"}
_THETAS = {FULL: 1e6, SLIDING: 1e4}


class Gemma3(Llama):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    norm_offset = 1
    has_windows = True
    # The published multimodal configs leave most of these out.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }

    def as_llama(self, fields: Fields) -> Fields:
        read_here = "hidden_act", "rope_scaling", "rope_theta"
        rest = {name: value for name, value in fields.items() if name not in read_here}
        return rest | {"rope_parameters": self.rope(fields, FULL)}

    def rope(self, fields: Fields, kind: str) -> Fields:
        """transformers 5 has a table by the type of layer, and transformers 4 these three fields."""
        theta = fields.get("rope_theta" if kind == FULL else "rope_local_base_freq", _THETAS[kind])
        scaling = fields.get("rope_scaling", {}) if kind == FULL else {}
        by_type = fields.get("rope_parameters", {})
        require(by_type.keys() <= _THETAS.keys(), f"rope_parameters must have entries for {FULL} and {SLIDING} only")
        return {"rope_theta": theta} | (by_type.get(kind) or {}) | scaling

    def types(self, fields: Fields) -> Sequence[str]:
        period = fields.get("sliding_window_pattern", 6)
        return layer_types(
            fields, [SLIDING if index % period else FULL for index in range(1, fields["num_hidden_layers"] + 1)]
        )

    def parts(self, fields: Fields) -> Fields:
        activation, local = fields["hidden_activation"], self.rope(fields, SLIDING)
        require(activation in _ACTIVATIONS, f"hidden_activation is {shown(activation)}, which is not supported")
        require(local.get("rope_type", "default") == "default", "scaled RoPE in sliding layers is not supported")
        require("attn_logit_softcapping" not in fields, "attn_logit_softcapping is not supported")
        is_causal = fields.get("use_bidirectional_attention", False) in (False, "vision")
        require(is_causal, "use_bidirectional_attention makes this an encoder, which cannot decode")
        bias, window = (
            fields.get("attention_bias", False),
            sliding_window(fields.get("sliding_window"), self.types(fields)),
        )
        return {
            **window,
            **dict.fromkeys(["qk_norm", "post_norms", "scales_embedding"], True),
            "qkv_bias": bias,
            "out_bias": bias,
            "activation": _ACTIVATIONS[activation],
            "window_theta": float(local["rope_theta"]) if window else 0.0,
            "score_dim": fields["query_pre_attn_scalar"],
            "logit_cap": fields.get("final_logit_softcapping", 0.0),
        }

    def written(self, config: ModelConfig, fields: Fields) -> Fields:
        rest = {
            name: value for name, value in fields.items() if name not in ("rope_theta", "rope_scaling", "hidden_act")
        }
        return rest | {
            "sliding_window": config.context,
            "layer_types": [FULL] * config.layers,
            **window_fields(config),
            "rope_parameters": {
                FULL: fields["rope_scaling"] | {"rope_theta": config.rope.theta},
                SLIDING: {"rope_type": "default", "rope_theta": config.window_theta or _THETAS[SLIDING]},
            },
            "hidden_activation": {ours: theirs for theirs, ours in _ACTIVATIONS.items()}[config.activation],
            "query_pre_attn_scalar": int(config.score_dim or config.head_dim),
            "final_logit_softcapping": float(config.logit_cap) or None,
        }

    def layer_map(self, config: ModelConfig, layer: LayerConfig) -> dict[str, Shapes]:
        return super().layer_map(config, layer) | norms(
            config.width,
            out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            down_norm="post_feedforward_layernorm",
        )


class Gemma4(Gemma3):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    norm_offset = 0
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma3.defaults,
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }

    def as_llama(self, fields: Fields) -> Fields:
        rest = {name: value for name, value in super().as_llama(fields).items() if name != "per_layer_config"}
        return rest | self.in_full_layers(fields)

    def in_full_layers(self, fields: Fields) -> Fields:
        """The sizes that differ there. Newer configs list them layer by layer."""
        if "per_layer_config" not in fields:
            count = fields.get("num_global_key_value_heads") if fields.get("attention_k_eq_v") else None
            return {"head_dim": fields["global_head_dim"]} | ({"num_key_value_heads": count} if count else {})
        listed, types = {int(index): sizes for index, sizes in fields["per_layer_config"].items()}, self.types(fields)
        usual = {name: fields[name] for name in ("head_dim", "num_key_value_heads")}
        sizes = {FULL: usual | listed.get(len(types) - 1, {}), SLIDING: usual}
        is_by_type = all(usual | listed.get(index, {}) == sizes[kind] for index, kind in enumerate(types))
        require(
            is_by_type and sizes[FULL].keys() == usual.keys(), "per_layer_config may only size the full layers' heads"
        )
        return sizes[FULL]

    def rope(self, fields: Fields, kind: str) -> Fields:
        return super().rope({"rope_parameters": fields["rope_parameters"]}, kind)

    def types(self, fields: Fields) -> Sequence[str]:
        return [*super().types(fields | {"sliding_window_pattern": 6})[:-1], FULL]  # whatever the config says

    def parts(self, fields: Fields) -> Fields:
        require(not fields.get("enable_moe_block"), "mixtures of experts are not supported, and this model is one")
        per_layer, shared = fields.get("hidden_size_per_layer_input", 0), fields.get("num_kv_shared_layers", 0)
        has_every_token = not per_layer or fields["vocab_size_per_layer_input"] == fields["vocab_size"]
        require(has_every_token, "vocab_size_per_layer_input must be the vocab_size")
        is_doubled, slides = shared and fields.get("use_double_wide_mlp"), SLIDING in self.types(fields)
        return super().parts(fields) | {
            "window_head_dim": fields["head_dim"] if slides else 0,
            "window_kv_heads": fields["num_key_value_heads"] if slides else 0,
            "score_dim": 1,
            "value_norm": True,
            "values_from_keys": fields.get("attention_k_eq_v", False),
            "shared_layers": shared,
            "shared_mlp_width": 2 * fields["intermediate_size"] if is_doubled else 0,
            "per_layer_width": per_layer,
            "layer_scale": True,
        }

    def written(self, config: ModelConfig, fields: Fields) -> Fields:
        return super().written(config, fields) | {
            "head_dim": config.window_head_dim or config.head_dim,
            "num_key_value_heads": config.window_kv_heads or config.kv_heads,
            "global_head_dim": config.head_dim,
            "num_global_key_value_heads": config.kv_heads,
            "attention_k_eq_v": config.values_from_keys,
            "num_kv_shared_layers": config.shared_layers,
            "use_double_wide_mlp": config.shared_mlp_width > 0,
            "vocab_size_per_layer_input": config.vocab_size,
            "hidden_size_per_layer_input": config.per_layer_width,
        }

    def tensor_map(self, config: ModelConfig) -> dict[str, Shapes]:
        if not (total := config.layers * config.per_layer_width):
            return super().tensor_map(config)
        return super().tensor_map(config) | {
            "per_layer_embedding": {"model.embed_tokens_per_layer.weight": (config.vocab_size, total)},
            "per_layer_projection": {"model.per_layer_model_projection.weight": (total, config.width)},
            **norms(config.per_layer_width, per_layer_norm="model.per_layer_projection_norm"),
        }

    def layer_map(self, config: ModelConfig, layer: LayerConfig) -> dict[str, Shapes]:
        weights = super().layer_map(config, layer)
        weights["scale"] = {"layer_scalar": (1,)}
        if size := config.per_layer_width:
            weights["embedding_gate/weight"] = {"per_layer_input_gate.weight": (size, config.width)}
            weights["embedding_out/weight"] = {"per_layer_projection.weight": (config.width, size)}
            weights |= norms(config.width, embedding_out_norm="post_per_layer_input_norm")
        return weights

    def spare_tensors(self, config: ModelConfig) -> list[str]:
        shared = range(len(config.cached_layers), config.layers)
        return [rf"^model\.layers\.{index}\.self_attn\.[kv]_" for index in shared]


class Gemma4Unified(Gemma4):
    """The 12B model, which has no per-layer embeddings."""

    model_type = "gemma4_unified_text"
    architecture = "Gemma4UnifiedForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
    }

    def parts(self, fields: Fields) -> Fields:
        return super().parts(fields | {"hidden_size_per_layer_input": 0})


class Gemma3Multimodal(Multimodal):
    model_type, text_type = "gemma3", Gemma3.model_type

    def language_model(self, fields: Fields) -> Fields:
        return super().language_model(fields) | {"final_logit_softcapping": None}  # which transformers skips here


class Gemma4Multimodal(Multimodal):
    model_type, text_type = "gemma4", Gemma4.model_type
    unused = (r"^(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\.",)


class Gemma4UnifiedMultimodal(Multimodal):
    model_type, text_type = "gemma4_unified", Gemma4Unified.model_type
