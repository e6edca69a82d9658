"""Hugging Face folders, good and bad. `test_parity.py` checks the numbers against transformers."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.storage.test_released_files import RELEASED
from tidar_jax import InputError
from tidar_jax.storage.drafter_file import read_drafter, write_drafter
from tidar_jax.storage.hf_config import read_config
from tidar_jax.storage.open import open_model
from tidar_jax.storage.pretrained import read_base, save_tensors

TOKENS = list(range(3, 40))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
GROWING = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.fixture
def copy(tmp_path, folder):
    return shutil.copytree(folder, tmp_path / "copy")


def logits(folder):
    return tiny.causal_logits(tidar_jax.load(folder, dtype="float32"), TOKENS)


def test_both_rope_layouts_give_the_same_logits(tmp_path):
    old = tiny.write_model(tmp_path / "old", rope_theta=50.0, rope_scaling={"type": "llama3", **LLAMA3})
    new = tiny.write_model(tmp_path / "new", rope_parameters={"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3})
    np.testing.assert_array_equal(logits(old), logits(new))
    assert not np.allclose(logits(new), logits(tiny.write_model(tmp_path / "plain", rope_theta=50.0)), atol=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"model_type": "gpt2"}, "'gpt2' is not supported; use one of llama"),
        ({"model_type": "qwen3_moe", "num_experts": 8}, "'qwen3_moe' is not supported, as it has a mixture of experts"),
        ({"model_type": "qwen3_next", "layer_types": ["linear_attention"]}, "as it has recurrent layers"),
        (tiny.GEMMA4 | {"enable_moe_block": True}, "mixtures of experts are not supported"),
        (tiny.GEMMA4 | {"num_kv_shared_layers": 3}, "needs an earlier layer of its kind"),
        (tiny.GEMMA4 | {"per_layer_config": {"0": {"head_dim": 4}}}, "only size the full layers' heads"),
        (tiny.GEMMA3 | {"use_bidirectional_attention": True}, "makes this an encoder"),
        (tiny.GEMMA3 | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (tiny.GEMMA3 | {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        (tiny.GEMMA3 | {"layer_types": ["chunked_attention"] * 3}, "layers of the type 'chunked_attention'"),
        (tiny.GEMMA3 | {"sliding_window": None}, "need a sliding_window above 0"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "lacks the field 'hidden_size'"),
        ({"intermediate_size": 100}, r"gate_proj.weight is \(96, 64\), and config.json implies \(100, 64\)"),
        (
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "sliding window is switched on, and model_type llama",
        ),
        (
            {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8},
            "sliding window is switched on, and model_type llama",
        ),
        ({"model_type": "ministral3"}, "lacks the field 'llama_4_scaling_beta'"),
        ({"model_type": "mistral3", "text_config": tiny.LLAMA, "quantization_config": {}}, "quantised"),
        ({"hidden_size": "64"}, "a field of the wrong type"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be between 1 and 512, not 1000000000"),
        ({"num_hidden_layers": 10**400}, "not a number that large"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be between 1 and"),
        ({"num_key_value_heads": 0}, "num_key_value_heads must be between 1 and"),
        ({"vocab_size": 10**12}, "vocab_size must be between"),
        ({"rms_norm_eps": float("nan")}, "norm_eps must be at least 0"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"is_causal": False}, "is_causal is False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"rope_scaling": [2]}, "a field of the wrong type"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 1e308}}, "a value that cannot be used"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "beta_slow": -1}}, "beta_slow must be above 0"),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3, "low_freq_factor": 4}}, "must be above low_freq_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 5}}, "would hide"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "RoPE by type of layer"),
        (
            {"model_type": "ministral3", "max_position_embeddings": 10**12, "rope_parameters": GROWING},
            "context must be between 1 and 16777216",
        ),
        ({"eos_token_id": 10**12}, "eos_token_id must be between"),
        ({"model_type": "qwen2"}, r"missing: model.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 1}, "unused: model.layers.1"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from the embedding"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(InputError, match=message):
        tidar_jax.load(copy)


def test_an_outer_original_context_wins_as_in_transformers(copy):
    edit_config(copy, rope_scaling={"type": "llama3", **LLAMA3}, original_max_position_embeddings=32)
    assert read_config(copy).rope.original_context == 32


def test_a_window_limits_a_llama_too(copy):
    edit_config(copy, sliding_window=8)
    assert read_config(copy).context == 8


@pytest.mark.parametrize("rule", [{"suppress_tokens": [5]}, {"forced_bos_token_id": 0}, {"min_new_tokens": 9}])
def test_a_rule_about_tokens_is_refused_wherever_transformers_would_obey_it(copy, rule):
    path, (name,) = copy / "generation_config.json", rule
    edit_config(copy, **rule)
    path.write_text(json.dumps({"suppress_tokens": [], "min_length": 0, "repetition_penalty": 1.1, "top_k": 20}))
    read_base(str(copy), None)
    path.write_text(json.dumps(rule))
    with pytest.raises(InputError, match=f"generation_config.json sets {name}"):
        read_base(str(copy), None)
    path.unlink()
    with pytest.raises(InputError, match=f"/config.json sets {name}"):
        read_base(str(copy), None)


def test_integer_weights_are_refused(copy):
    edit_tensors(copy, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].astype(np.int8)}))
    with pytest.raises(InputError, match=r"lm_head\.weight is stored as I8"):
        tidar_jax.load(copy)


def test_a_peft_adapter_is_not_passed_over(copy):
    (copy / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match="holds a PEFT adapter"):
        tidar_jax.load(copy)


@pytest.mark.parametrize("homes", [None, {"a": 3}, {"a": "../copy/kept"}, {"a": "/kept"}])
def test_an_index_may_name_only_files_in_its_folder(copy, homes):
    (copy / "model.safetensors").rename(copy / "kept")
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(InputError, match=r"index\.json (must have a weight_map|lists .* not a file inside)"):
        tidar_jax.load(copy)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json", "run.json"])
def test_a_huge_file_of_settings_is_not_read(copy, name):
    with (copy / name).open("wb") as file:
        file.truncate(2**27 + 1)
    with pytest.raises(InputError, match=f"{name} must be a file of at most"):
        tidar_jax.load(copy)


def test_another_tools_run_file_does_not_hide_the_weights(copy, base):
    (copy / "run.json").write_text('{"name": "sweep 3"}')
    assert open_model(str(copy), "float32").config == base.transformer.config
    shutil.copy(RELEASED / "full_run/run.json", copy)
    with pytest.raises(InputError, match="both a training run and a model's weights"):
        tidar_jax.load(copy)


def test_a_sliding_window_that_is_switched_off_loads(tmp_path, folder):
    tiny.write_model(tmp_path, use_sliding_window=False, sliding_window=8, max_window_layers=1)
    assert read_config(tmp_path) == read_config(folder)


@pytest.mark.parametrize(("given", "window"), [({}, 4096), ({"sliding_window": None}, 0), ({"sliding_window": 8}, 8)])
def test_mistrals_window_leaves_its_context_whole(tmp_path, given, window):
    config = read_config(tiny.write_model(tmp_path, model_type="mistral", max_position_embeddings=32768, **given))
    assert (config.window, config.context) == (window, 32768)


def test_gemma_4s_files_may_hold_keys_for_the_layers_that_share_them(tmp_path):
    expected = logits(tiny.write_model(tmp_path, **tiny.GEMMA4))
    edit_tensors(tmp_path, lambda t: t.update({"model.layers.3.self_attn.k_proj.weight": t["lm_head.weight"].copy()}))
    np.testing.assert_array_equal(logits(tmp_path), expected)


def test_two_names_for_one_tensor_are_refused(tmp_path):
    edit_tensors(tiny.write_model(tmp_path), lambda t: t.update({"diffusion_head.weight": -t["lm_head.weight"]}))
    with pytest.raises(InputError, match=r"two tensors for lm_head\.weight"):
        tidar_jax.load(tmp_path)


def test_qwen2_has_biases_and_qwen3_its_own_head_dim(tmp_path):
    qwen2 = tidar_jax.load(tiny.write_model(tmp_path / "2", model_type="qwen2"))
    assert np.abs(qwen2.params["params"]["layer_0"]["qkv"]["bias"]).min() > 0
    qwen3 = tidar_jax.load(tiny.write_model(tmp_path / "3", model_type="qwen3", hidden_size=32, head_dim=16))
    assert qwen3.params["params"]["layer_0"]["qkv"]["weight"].shape == (8 * 16, 32)


def test_tying(tmp_path):
    expected = logits(tiny.write_model(tmp_path, tie_word_embeddings=True))
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(InputError, match=r"missing: lm_head\.weight"):
        tidar_jax.load(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    np.testing.assert_array_equal(logits(tmp_path), expected)


def test_shards_load_like_one_file(tmp_path, folder):
    tensors = load_file(tiny.write_model(tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    homes = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    np.testing.assert_array_equal(logits(tmp_path), logits(folder))
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-1\.safetensors is missing"):
        tidar_jax.load(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_that_are_joined_may_differ_in_dtype(copy, dtype):
    names = [f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv"]
    kinds = dict(zip(names, ["float16", "bfloat16", "float32"], strict=True))
    edit_tensors(copy, lambda tensors: tensors.update({name: tensors[name].astype(kinds[name]) for name in names}))
    stored = load_file(copy / "model.safetensors")
    joined = read_base(str(copy), dtype).params["params"]["layer_0"]["qkv"]["weight"]
    np.testing.assert_array_equal(joined, np.concatenate([stored[name].astype(dtype) for name in names]), strict=True)


def test_a_file_that_is_replaced_while_it_is_read_does_not_mix_two_models(copy, monkeypatch):
    path, expected = copy / "model.safetensors", read_base(str(copy), None).params
    others = {name: np.zeros_like(tensor) for name, tensor in load_file(path).items()}

    def replacing(weights):
        save_tensors(path, others, {"format": "pt"})
        return jax.device_put(weights)

    monkeypatch.setattr("tidar_jax.storage.pretrained.place", replacing)
    jax.tree.map(np.testing.assert_array_equal, read_base(str(copy), None).params, expected)


def test_damaged_folders_name_the_file(tmp_path):
    weights = tiny.write_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors is missing, cut short"):
        tidar_jax.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(InputError, match="pickled weights are not read"):
        tidar_jax.load(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"cannot read .*tokenizer\.json"):
        tidar_jax.load(tmp_path)
    with pytest.raises(InputError, match="there is no folder"):
        tidar_jax.load(tmp_path / "absent")


def test_a_transposed_view_is_saved_as_it_reads(tmp_path):
    view = np.arange(6.0).reshape(2, 3).T
    save_tensors(tmp_path / "file", {"view": view}, {})
    np.testing.assert_array_equal(load_file(tmp_path / "file")["view"], view)


@pytest.fixture
def drafter_file(tmp_path, folder, model):
    bundle = dataclasses.replace(read_base(str(folder), "float32"), params=model.params, drafter=tiny.DRAFTER)
    write_drafter(tmp_path / "drafter.safetensors", bundle)
    return tmp_path / "drafter.safetensors"


def test_a_drafter_file_finds_its_base_or_a_copy_of_it(tmp_path, model, drafter_file):
    for base, dtype in [(None, "float32"), (str(tiny.write_model(tmp_path / "copy")), "bfloat16")]:
        loaded = open_model(str(drafter_file), dtype, base=base)
        assert loaded.drafter == tiny.DRAFTER
        jax.tree.map(np.testing.assert_array_equal, loaded.params["drafter"], model.params["drafter"])


def test_a_drafter_is_refused_on_another_base(tmp_path, folder, drafter_file):
    other = tiny.write_model(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match=f"trained on {folder} .* does not fit {other}"):
        tidar_jax.load(drafter_file, base=str(other))


def test_a_newer_format_is_refused(drafter_file):
    drafter_file.write_bytes(drafter_file.read_bytes().replace(b'format_version\\": 3', b'format_version\\": 9'))
    with pytest.raises(InputError, match="format version 9"):
        tidar_jax.load(drafter_file)


def test_a_folders_own_weights_come_before_the_base_that_its_adapter_names(copy, drafter_file):
    shutil.copy(drafter_file, copy)
    opened = open_model(str(copy), "float32")
    assert (opened.base.name, opened.drafter) == (str(copy), tiny.DRAFTER)
    with pytest.raises(InputError, match="not an adapter"):
        tidar_jax.load(copy, base=str(copy))

    edit_tensors(copy, lambda tensors: tensors["model.embed_tokens.weight"][5, :3].fill(0))
    with pytest.raises(InputError, match=f"does not fit {copy}"):
        tidar_jax.load(copy)
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    (copy / "model.safetensors.index.json").unlink()
    with pytest.raises(InputError, match="pickled weights are not read"):
        tidar_jax.load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.pop("template_args"), "lacks the field 'template_args'"),
        (lambda header: header.update(base={"name": 3, "fingerprint": ""}), "base must hold only text"),
        (lambda header: header["drafter"].update(lora_rank=10**9), "lora_rank must be between"),
        (lambda header: header["drafter"].update(experts=2), "experts"),
        (lambda header: header["drafter"].update(block_size=8), "do not fit its settings"),
        (lambda header: header["drafter"].update(lora_rank=0), "do not fit its settings"),
    ],
)
def test_a_damaged_drafter_is_one_message(drafter_file, change, message):
    header = read_drafter(drafter_file).header
    change(header)
    save_tensors(drafter_file, load_file(drafter_file), {"tidar_jax": json.dumps(header)})
    with pytest.raises(InputError, match=f"drafter.safetensors.*{message}"):
        tidar_jax.load(drafter_file)
