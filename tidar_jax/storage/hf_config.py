"""A Hugging Face `config.json`, read into a ModelConfig. A setting that would change the result is used or refused."""

import math
import re
from pathlib import Path

from tidar_jax.config.errors import InputError, require, require_range, shown
from tidar_jax.config.model import LARGEST, DrafterConfig, ModelConfig, RopeConfig
from tidar_jax.model.families import FAMILIES
from tidar_jax.model.families.llama import Fields, Llama
from tidar_jax.storage.hub import INDEX_FILE, OUR_KEY, WEIGHTS_FILE, faults_in, read_fields, require_version

EXPORT_VERSION = 1

# Each type of RoPE, with the settings that only it has.
ROPE_TUNING = {
    "default": (),
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_fast", "beta_slow", "truncate"),
    "proportional": ("partial_rotary_factor",),
}
# Each size, with our name for it.
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "intermediate_size": "mlp_width",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "max_position_embeddings": "context",
}
_SWITCHES = (
    "tie_word_embeddings",
    "attention_bias",
    "mlp_bias",
    "use_sliding_window",
    "attention_k_eq_v",
    "use_double_wide_mlp",
)
# Settings that transformers obeys in any family, with the only values that we can.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu",),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "attention_chunk_size": (),
    "kv_sharing_modes": (),
    "transformers_weights": (WEIGHTS_FILE, INDEX_FILE),
}
# What a config's model_type, field names or layer_types give away, in a family that we do not have.
_UNSUPPORTED = {
    "a mixture of experts": r"num_(local_)?experts|n_routed_experts",
    "recurrent layers": r"mamba|rwkv|recurrent|linear_attention",
    "a tower for images": r"vision_config",
}
# Rules about which tokens may be written, with the value that turns each off. Unlike the sampling defaults that stand
# beside them, they have no option of ours to take their place.
_TOKEN_RULES = {
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "constraints": None,
    "stop_strings": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "token_healing": False,
    "guidance_scale": 1,
}


def read_config(folder: Path) -> ModelConfig:
    fields = _config_fields(path := folder / "config.json")
    with faults_in(path):
        return model_config(fields)


def read_family(folder: Path) -> Llama:
    """Of its language model."""
    fields = _config_fields(path := folder / "config.json")
    with faults_in(path):
        return _family(_family(fields).language_model(fields))


def read_mask_token(folder: Path) -> tuple[int, DrafterConfig] | None:
    fields = _config_fields(path := folder / "config.json")
    with faults_in(path):
        return _family(fields).mask_token(fields)


def require_plain_generation(folder: Path) -> None:
    """As in transformers, `config.json` holds these settings for a model that has no `generation_config.json`."""
    path = path if (path := folder / "generation_config.json").exists() else folder / "config.json"
    fields = read_fields(path)
    for name, off in _TOKEN_RULES.items():
        advice = "to decode without it, remove it from a copy of the folder"
        require(fields.get(name) in (off, None, [], {}), f"{path} sets {name}, which is not supported; {advice}")


def _config_fields(path: Path) -> Fields:
    fields = read_fields(path)
    if OUR_KEY in fields:
        require_version(path, fields[OUR_KEY], EXPORT_VERSION)
    return fields


def _family(fields: Fields) -> Llama:
    kind = fields["model_type"]
    if kind not in FAMILIES:
        text = fields.get("text_config") or fields
        clues = str([kind, text.get("layer_types"), *(name for name, value in (fields | text).items() if value)])
        parts = " and ".join(part for part, clue in _UNSUPPORTED.items() if re.search(clue, clues))
        cause = f", as it has {parts}" if parts else ""
        raise InputError(f"model_type {kind!r} is not supported{cause}; use one of {', '.join(FAMILIES)}")
    return FAMILIES[kind]


def model_config(given: Fields) -> ModelConfig:
    family = _family(given := _family(given).language_model(given))
    own = {key: value for key, value in {**family.defaults, **given}.items() if value is not None}
    _require_sizes(own)
    _require_usable(fields := family.as_llama(own))
    heads, rope = fields["num_attention_heads"], _rope_config(fields, family)
    return ModelConfig(
        vocab_size=fields["vocab_size"],
        width=fields["hidden_size"],
        mlp_width=fields["intermediate_size"],
        layers=fields["num_hidden_layers"],
        heads=heads,
        kv_heads=fields.get("num_key_value_heads") or heads,
        head_dim=fields.get("head_dim", fields["hidden_size"] // heads),
        context=_context(fields, rope, family.context_limit(own)),
        norm_eps=fields.get("rms_norm_eps", 1e-6),
        rope=rope,
        tied=fields.get("tie_word_embeddings", False),
        **family.parts(own),
    )


def _require_usable(fields: Fields) -> None:
    require("quantization_config" not in fields, "quantised weights are not supported")
    for name, value in fields.items():
        if name in _FIXED:
            require(value in _FIXED[name], f"{name} is {shown(value)}, which is not supported")
        if name in _SWITCHES:  # the text "false" would count as true
            require(isinstance(value, bool), f"a field of the wrong type: {name} must be true or false")


def _require_sizes(fields: Fields) -> None:
    for name in filter(_SIZES.__contains__, fields):
        require(type(fields[name]) is int, f"a field of the wrong type: {name} must be a whole number")
        require_range(name, fields[name], 1, LARGEST[_SIZES[name]])


def _context(fields: Fields, rope: RopeConfig, limit: int | None) -> int:
    stretched = int(rope.original_context * rope.factor) if rope.kind == "yarn" else 0
    context: int = max(fields["max_position_embeddings"], stretched)
    return context if limit is None else min(context, limit)


def _rope_config(fields: Fields, family: Llama) -> RopeConfig:
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 joins them as rope_parameters.
    given = fields.get("rope_scaling") or fields.get("rope_parameters", {})
    require(not any(isinstance(value, dict) for value in given.values()), "RoPE by type of layer is not supported")
    rope: Fields = fields | {key: value for key, value in given.items() if value is not None}
    if "original_max_position_embeddings" in fields:  # the one setting for which transformers prefers the outer value
        rope["original_max_position_embeddings"] = fields["original_max_position_embeddings"]
    kind, theta = rope.get("rope_type") or rope.get("type", "default"), float(rope.get("rope_theta", 10_000))
    require(kind in ROPE_TUNING, f"the RoPE type {kind!r} is not supported; use one of {', '.join(ROPE_TUNING)}")
    is_kept = fields.get("rope_parameters", {}).get("rope_theta") in (None, theta)
    require(is_kept, "rope_scaling would hide the rope_theta in rope_parameters; move its settings there")
    is_whole = rope.get("partial_rotary_factor", 1) == 1
    require(is_whole or kind == "proportional", f"partial_rotary_factor is not supported with the RoPE type {kind!r}")
    query_growth = family.query_growth(rope)
    if kind == "default" and not query_growth:
        return RopeConfig(theta=theta)
    return RopeConfig(
        kind=kind,
        theta=theta,
        factor=1.0 if kind == "default" else rope.get("factor", 1.0) if kind == "proportional" else rope["factor"],
        original_context=rope.get("original_max_position_embeddings") or rope["max_position_embeddings"],
        amplitude=_yarn_amplitude(rope) if kind == "yarn" else 1.0,
        query_growth=query_growth,
        **{name: rope[name] for name in ROPE_TUNING[kind] if name in rope},
    )


def _yarn_amplitude(rope: Fields) -> float:
    def grown(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return grown(rope["mscale"]) / grown(rope["mscale_all_dim"])
    return grown(1)
