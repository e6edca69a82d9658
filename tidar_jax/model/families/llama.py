"""Llama, which SmolLM2 is too. Every other family says how it differs from this one."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tidar_jax.config.errors import require, shown
from tidar_jax.config.model import DrafterConfig, LayerConfig, ModelConfig

Fields = dict[str, Any]  # of a JSON object, such as config.json
Shapes = dict[str, tuple[int, ...]]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Llama:
    """How a family's files describe a model.

    Attributes:
        model_type: In config.json.
        architecture: transformers' class. It is empty for a family that is read but never written.
        defaults: For the fields that config.json may leave out, where they are not Llama's.
        renamed: Patterns in the names of tensors, with what Llama has in their place.
        unused: Patterns of the tensors that are left out.
        norm_offset: What is added to a norm's stored weight to give its scale.
        has_windows: Whether `parts` reads a sliding window.
    """

    model_type: ClassVar[str] = "llama"
    architecture: ClassVar[str] = "LlamaForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {}
    renamed: ClassVar[Mapping[str, str]] = {}
    unused: ClassVar[tuple[str, ...]] = (r"rotary_emb\.inv_freq$",)  # old checkpoints store RoPE's frequencies
    norm_offset: ClassVar[int] = 0
    has_windows: ClassVar[bool] = False

    def language_model(self, fields: Fields) -> Fields:
        """The config of the part that reads and writes text."""
        return fields

    def as_llama(self, fields: Fields) -> Fields:
        """The sizes and the RoPE of the layers that have no window, under Llama's names."""
        return fields

    def parts(self, fields: Fields) -> Fields:
        """ModelConfig's optional fields."""
        bias = fields.get("attention_bias", False)
        return {"qkv_bias": bias, "out_bias": bias, "mlp_bias": fields.get("mlp_bias", False)}

    def written(self, config: ModelConfig, fields: Fields) -> Fields:
        """The reverse of `as_llama` and `parts`, from the `fields` that Llama would have."""
        return fields

    def context_limit(self, fields: Fields) -> int | None:
        """Past a window that the family does not have, transformers' forward pass and its cache disagree."""
        if self.has_windows:
            return None
        if "layer_types" in fields or "use_sliding_window" in fields:
            slides = SLIDING in layer_types(fields)
            require(not slides, f"a sliding window is switched on, and model_type {self.model_type} has none")
            return None
        return fields.get("sliding_window")

    def query_growth(self, rope: Fields) -> float:
        return 0.0

    def mask_token(self, fields: Fields) -> tuple[int, DrafterConfig] | None:
        """For a model that was published ready to draft: its mask's id, and the blocks that it was trained on."""
        return None

    def tensor_map(self, config: ModelConfig) -> dict[str, Shapes]:
        """For each of our weights, the Hugging Face tensors that are joined along their first axis to make it."""
        weights: dict[str, Shapes] = {
            "embedding": {EMBEDDING: (config.vocab_size, config.width)},
            "final_norm/scale": {"model.norm.weight": (config.width,)},
        }
        if not config.tied:
            weights["output"] = {HEAD: (config.vocab_size, config.width)}
        for index, layer in enumerate(config.each_layer):
            for name, shapes in self.layer_map(config, layer).items():
                weights[f"layer_{index}/{name}"] = {f"model.layers.{index}.{part}": s for part, s in shapes.items()}
        return weights

    def layer_map(self, config: ModelConfig, layer: LayerConfig) -> dict[str, Shapes]:
        width, mlp = config.width, layer.mlp_width
        queries, keys = config.heads * layer.head_dim, layer.kv_heads * layer.head_dim
        values = 0 if layer.values_from_keys else keys
        projections = {
            "qkv": (config.qkv_bias, width, {"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": values}),
            "out": (config.out_bias, queries, {"self_attn.o": width}),
            "gate_up": (config.mlp_bias, width, {"mlp.gate": mlp, "mlp.up": mlp}),
            "down": (config.mlp_bias, mlp, {"mlp.down": width}),
        }
        weights = norms(width, attention_norm="input_layernorm", mlp_norm="post_attention_layernorm")
        if config.qk_norm:
            weights |= norms(layer.head_dim, query_norm="self_attn.q_norm")
        if config.qk_norm and keys:
            weights |= norms(layer.head_dim, key_norm="self_attn.k_norm")
        for name, (has_bias, inputs, parts) in projections.items():
            parts = {part: outputs for part, outputs in parts.items() if outputs}
            weights[f"{name}/weight"] = {f"{part}_proj.weight": (outputs, inputs) for part, outputs in parts.items()}
            if has_bias:
                weights[f"{name}/bias"] = {f"{part}_proj.bias": (outputs,) for part, outputs in parts.items()}
        return weights

    def spare_tensors(self, config: ModelConfig) -> list[str]:
        """Patterns of those that this model's files may hold, though it has no use for them."""
        return []


class Multimodal(Llama):
    """A language model of the type `text_type`, beside towers for images or sound that are left out."""

    architecture = ""
    text_type: ClassVar[str]
    renamed: ClassVar[Mapping[str, str]] = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
    unused = (r"^(model\.)?(vision_tower|multi_modal_projector)\.",)

    def language_model(self, fields: Fields) -> Fields:
        outer = "tie_word_embeddings", "quantization_config", "transformers_weights"
        text = {"model_type": self.text_type} | fields["text_config"]
        return text | {name: fields[name] for name in outer if name in fields}


def norms(width: int, **names: str) -> dict[str, Shapes]:
    return {f"{ours}/scale": {f"{theirs}.weight": (width,)} for ours, theirs in names.items()}


# Sliding windows.

FULL, SLIDING = "full_attention", "sliding_attention"


def layer_types(fields: Fields, otherwise: Sequence[str] | None = None) -> Sequence[str]:
    """As `fields` lists them, or else as given, or else by Qwen's switches."""
    count = fields["num_hidden_layers"]
    first = fields.get("max_window_layers", 28) if fields.get("use_sliding_window") else count
    types = fields.get("layer_types", otherwise or [SLIDING if index >= first else FULL for index in range(count)])
    require(len(types) == count, f"layer_types has {len(types)} entries, and num_hidden_layers is {count}")
    for kind in types:
        require(kind in (FULL, SLIDING), f"layers of the type {shown(kind)} are not supported")
    return types


def sliding_window(window: int | None, types: Sequence[str]) -> Fields:
    """ModelConfig's fields for it."""
    if SLIDING not in types:
        return {}
    require(type(window) is int and window > 0, f"sliding layers need a sliding_window above 0, not {shown(window)}")
    return {"window": window, "full_layers": tuple(index for index, kind in enumerate(types) if kind == FULL)}


def window_fields(config: ModelConfig) -> Fields:
    """The reverse."""
    types = [SLIDING if layer.window else FULL for layer in config.each_layer]
    return {"sliding_window": config.window, "layer_types": types} if config.window else {}
