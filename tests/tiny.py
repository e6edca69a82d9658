"""Tiny models for the tests. They share one shape, so that they share compiled programs."""

import dataclasses
import json

import jax
import numpy as np

from tidar_jax.api import Model
from tidar_jax.config.model import DrafterConfig
from tidar_jax.decoding.step import prefill
from tidar_jax.decoding.verification import InUse, Sampler
from tidar_jax.model.transformer import Rows, Transformer
from tidar_jax.ops.attention import KeyRange, RangeMask
from tidar_jax.storage.hf_config import read_config, read_family
from tidar_jax.storage.pretrained import write_weights

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = ["tidar", "anchor_bss", "anchor_lw", "unanchored", "adaptive"]
K = 4
DRAFTER = DrafterConfig(block_size=K, lora_rank=4, head_width=16)
BOS, EOS, OTHER_EOS = 0, 1, 2
VOCAB, ROWS = 60, 64
ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789 \n.,:?+-=<>[]\x1b/!*😀"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% if think is defined and not think %}!{% endif %}{% endif %}"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
LLAMA = {
    "model_type": "llama",
    "vocab_size": ROWS,
    "hidden_size": ROWS,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
# Windows far shorter than the tests' texts. Gemma 4's layers are of four kinds, and the last two share keys.
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 8,
    "query_pre_attn_scalar": 6,
    "sliding_window": 7,
    "layer_types": [SLIDING, SLIDING, FULL],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 7,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": ROWS,
    "hidden_size_per_layer_input": 12,
    "final_logit_softcapping": 3.0,
}
GEMMA4_LARGE = GEMMA4 | {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "tie_word_embeddings": True,
}
WINDOWED = {"mistral": {"model_type": "mistral", "sliding_window": 7}, "gemma3": GEMMA3, "gemma4": GEMMA4}


def byte_names(text):
    """The name of each of the text's bytes in a byte-level vocabulary, which has no blank or control characters."""
    hidden = [*range(33), *range(127, 161), 173]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in text.encode()]


def write_bpe(folder, specials, tokens, merges=(), *, byte_fallback=False, **components):
    """A tokenizer.json as on the hub. It is written by hand, as tokenizers 0.23 cannot read what 1.0 saves."""
    names = dict.fromkeys([*specials, *tokens, *map("".join, merges)])
    model = {"type": "BPE", "vocab": {name: index for index, name in enumerate(names)}, "merges": merges}
    flags = {"special": True} | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": index, "content": name, **flags} for index, name in enumerate(specials)]
    definition = {"version": "1.0", "model": model | {"byte_fallback": byte_fallback}, "added_tokens": added}
    (folder / "tokenizer.json").write_text(json.dumps(definition | components))


def write_tokenizer(folder, *, adds_bos=True):
    """One token a byte, with a BOS in front as Llama has."""
    specials, tokens = ["<s>", "</s>", "<end>"], byte_names(ALPHABET)
    assert len({*specials, *tokens}) == VOCAB
    template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    bos_first = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    post_processor = bos_first if adds_bos else None
    write_bpe(folder, specials, tokens, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL, post_processor=post_processor)
    write_settings(folder, chat_template=CHAT_TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [OTHER_EOS], "temperature": 9.0}))


def write_sentencepiece(folder, words=("sky", "is", "blue", "cat", "cats"), template=None):
    """As Mistral 7B's is laid out: a space before the text, and bytes for what it has no piece for."""
    merges = list(dict.fromkeys((f"▁{word[:size]}", word[size]) for word in words for size in range(len(word))))
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    steps = [
        spaces,
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    parts = {"pre_tokenizer": metaspace, "decoder": {"type": "Sequence", "decoders": steps}}
    write_bpe(folder, ["<s>", "</s>", "<q>", "</q>"], tokens, merges, byte_fallback=True, **parts)
    write_settings(folder, chat_template=template)


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def lively_params(transformer, seed=0):
    """Random weights, with none left at zero or one, and large enough that attention matters."""
    generator = np.random.default_rng(seed)
    shapes = jax.eval_shape(transformer.random_params, jax.random.key(0))

    def draw(path, leaf):
        is_norm = path[-1].key == "scale"
        return np.float32(is_norm + 0.2 * generator.standard_normal(leaf.shape))

    return jax.tree.map_with_path(draw, shapes)


def write_model(folder, seed=0, **changes):
    """A Hugging Face folder with random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    write_tokenizer(folder)
    config = read_config(folder)
    weights = lively_params(Transformer(config), seed)["params"]
    if not config.tied:
        weights["output"][[EOS, OTHER_EOS]] *= 0.3  # so that most outputs are long
    write_weights(folder, config, weights, read_family(folder))
    return folder


def with_drafter(model, drafter=DRAFTER):
    transformer = Transformer(model.transformer.config, drafter, model.transformer.execution)
    params = {**model.params, "drafter": jax.device_put(lively_params(transformer, 1)["drafter"])}
    return Model(transformer, params, model.tokenizer)


def with_context(model, context):
    config = dataclasses.replace(model.transformer.config, context=context)
    return dataclasses.replace(model, transformer=model.transformer.clone(config=config))


def as_on_an_accelerator(model):
    """With the step that a GPU or a TPU runs, which has no loops."""
    execution = dataclasses.replace(model.transformer.execution, platform="gpu")
    return dataclasses.replace(model, transformer=model.transformer.clone(execution=execution))


def bigram(model, table):
    """The same model, except that its logits after token t are `table[t]`."""
    base = jax.tree.map(np.zeros_like, model.params["params"])
    base["embedding"] = np.eye(ROWS, dtype=np.float32) * 1000
    base["final_norm"]["scale"] = np.full(ROWS, ROWS**-0.5, np.float32)
    base["output"] = np.broadcast_to(np.float32(table), (ROWS, ROWS)).T
    return dataclasses.replace(model, params={**model.params, "params": jax.device_put(base)})


def reciting(model, tokens):
    """A model that says each of `tokens`, which must differ, after the one before, and then starts over."""
    table = np.zeros((ROWS, ROWS))
    table[tokens, np.roll(tokens, -1)] = 10
    return bigram(model, table)


def causal_logits(model, tokens, positions=None):
    """By the training path, with no cache."""
    index = np.arange(len(tokens))[None]
    rows = Rows(np.array([tokens]), index if positions is None else np.array([positions]))

    def logits(params):
        hidden, _ = model.transformer.forward(params, rows, RangeMask(KeyRange(0 * index, index + 1)))
        return model.transformer.logits(params, hidden)[0]

    return np.asarray(jax.jit(logits)(jax.device_put(model.params)))


def masks_like(model, token):
    """A bigram model whose masks give the logits that follow `token`."""
    drafter = jax.tree.map(np.zeros_like, model.params["drafter"])
    drafter["masks"][:, token] = 1000
    return dataclasses.replace(model, params={**model.params, "drafter": jax.device_put(drafter)})


def sampler(sampling, seed=0):
    return Sampler(sampling, np.uint32([0, seed]), InUse.of(sampling))


def first_state(model, prompt, **options):
    return prefill(model.params, model.decoder(**options), [model.encode(prompt)])
