"""Against transformers itself."""

import copy
import dataclasses

import jax
import numpy as np
import pytest
import tiny

import tidar_jax
from tests.storage.test_nemotron import MASK_ID, as_nemotron
from tests.storage.test_pretrained import edit_config
from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.decoding.state import Sampling
from tidar_jax.model.transformer import CLEAN, Rows
from tidar_jax.ops.attention import KeyRange, RangeMask
from tidar_jax.storage import pretrained

pytestmark = pytest.mark.parity

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Ann has 3 bags of 12 pears. How many?",
]
LONG = {"max_position_embeddings": 131072}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}
SHAPES = {
    "llama": {},
    "llama, tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "hidden_size": 32, "head_dim": 16},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "llama3": {**LONG, "head_dim": 64, "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    "yarn": {**LONG, "model_type": "qwen3", "head_dim": 128, "rope_parameters": YARN},
    "yarn, tuned": {**LONG, "rope_parameters": YARN | {"beta_fast": 16, "mscale": 1.0, "mscale_all_dim": 0.5}},
    "mistral": {"model_type": "mistral", "head_dim": 32},
    "ministral3": {"model_type": "ministral3", "max_position_embeddings": 262144, "pad_token_id": None},
    "mistral, windowed": tiny.WINDOWED["mistral"],
    "qwen3, windowed": {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "gemma3": tiny.GEMMA3,
    "gemma4": tiny.GEMMA4,
    "gemma4, large": tiny.GEMMA4_LARGE,
    "gemma4, unified": tiny.GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
}


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def save_theirs(torch, transformers, folder, shape):
    """A model that transformers makes and saves, in shards. Its weights are exact in bfloat16."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(tiny.LLAMA | shape))
    return save_lively(torch, transformers.AutoModelForCausalLM.from_config(config), folder)


def save_lively(torch, theirs, folder):
    for weight in theirs.state_dict().values():
        if weight.is_floating_point() and weight.isfinite().all():
            weight.copy_(((weight == 1).all() + 0.15 * torch.randn_like(weight)).bfloat16())
    theirs.eval().save_pretrained(folder, max_shard_size="100KB")
    tiny.write_tokenizer(folder)
    return theirs


@pytest.mark.parametrize("name", SHAPES)
def test_logits_and_greedy_ids(torch, transformers, tmp_path, name):
    theirs = save_theirs(torch, transformers, tmp_path, SHAPES[name])
    ours, tokens = tidar_jax.load(tmp_path, dtype="float32"), list(range(3, 50))
    np.testing.assert_allclose(tiny.causal_logits(ours, tokens), theirs(torch.tensor([tokens])).logits[0], atol=1e-4)
    ids = ours.generate(tokens, max_new_tokens=12, method="ar").token_ids
    assert theirs(torch.tensor([tokens + ids])).logits[0, len(tokens) - 1 : -1, : tiny.VOCAB].argmax(-1).tolist() == ids


@pytest.mark.parametrize("name", ["llama3", "yarn", "ministral3"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.03)])
def test_scaled_rope_far_into_the_context(torch, transformers, tmp_path, name, dtype, tolerance):
    theirs = save_theirs(torch, transformers, tmp_path, SHAPES[name])
    positions, tokens = [0, 256, 257, 4094, 4095, 16_383, 16_384, 32_768, 79_999, 80_000], list(range(3, 13))
    inputs = {"position_ids": torch.tensor([positions]), "attention_mask": torch.ones(1, 10)}
    expected = theirs(torch.tensor([tokens]), **inputs).logits[0].numpy()
    for attention, platform in (("auto", "cpu"), ("xla", "cpu"), ("xla", "gpu")):  # the last rounds activations too
        ours = tidar_jax.load(tmp_path, dtype=dtype, attention=attention)
        execution = dataclasses.replace(ours.transformer.execution, platform=platform)
        model = dataclasses.replace(ours, transformer=ours.transformer.clone(execution=execution))
        error = np.abs(tiny.causal_logits(model, tokens, positions) - expected).max()
        assert error < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4, unified"])
def test_gemma_beside_its_towers(torch, transformers, tmp_path, name):
    text = copy.deepcopy(tiny.LLAMA | SHAPES[name] | {"tie_word_embeddings": True})
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    towers = {"vision_config": small} | ({} if name == "gemma3" else {"audio_config": small})
    config = transformers.AutoConfig.for_model(text["model_type"].removesuffix("_text"), text_config=text, **towers)
    theirs = save_lively(torch, transformers.AutoModelForImageTextToText.from_config(config), tmp_path / "in")
    tokens = list(range(3, 50))
    expected = theirs(torch.tensor([tokens])).logits
    np.testing.assert_allclose(tiny.causal_logits(tidar_jax.load(tmp_path / "in"), tokens), expected[0], atol=1e-4)
    exported = load_theirs(transformers, tidar_jax.export(tmp_path / "in", tmp_path / "out"))
    np.testing.assert_allclose(exported(torch.tensor([tokens])).logits, expected, atol=1e-5)


def test_a_mistral_with_windows_in_some_layers(torch, transformers, tmp_path):
    shape = {"model_type": "ministral", "head_dim": 16, "sliding_window": 7, "layer_types": [tiny.SLIDING, tiny.FULL]}
    save_theirs(torch, transformers, tmp_path, shape)
    edit_config(tmp_path, model_type="mistral")  # as Ministral 8B was published
    tokens = list(range(3, 50))
    expected = load_theirs(transformers, tmp_path)(torch.tensor([tokens])).logits[0]
    np.testing.assert_allclose(tiny.causal_logits(tidar_jax.load(tmp_path), tokens), expected, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_ministral3_beside_its_vision_tower(torch, transformers, tmp_path, tied):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config=tiny.LLAMA | SHAPES["ministral3"],
        vision_config=vision | {"num_hidden_layers": 1},
        image_token_index=63,
        tie_word_embeddings=tied,
    )
    theirs, tokens = transformers.Mistral3ForConditionalGeneration(config).eval(), list(range(3, 50))
    theirs.save_pretrained(tmp_path / "in")
    tiny.write_tokenizer(tmp_path / "in")
    expected = theirs(torch.tensor([tokens])).logits
    ours = tidar_jax.load(tmp_path / "in", dtype="float32")
    np.testing.assert_allclose(tiny.causal_logits(ours, tokens), expected[0], atol=1e-5)
    exported = load_theirs(transformers, tidar_jax.export(tmp_path / "in", tmp_path / "out"))
    np.testing.assert_allclose(exported(torch.tensor([tokens])).logits, expected, atol=1e-5)


def test_nemotrons_block_is_ministral3_on_mask_ids(torch, transformers, tmp_path):
    theirs = save_theirs(torch, transformers, tmp_path / "in", SHAPES["ministral3"])
    ours = tidar_jax.load(as_nemotron(tmp_path / "in"), dtype="float32")
    index, clean = np.arange(6 + tiny.K)[None], 6
    positions, seen = 16_377 + index, np.where(index < clean, index + 1, index.size)
    rows = Rows(3 + index, positions, np.where(index < clean, CLEAN, index - clean))
    hidden, _ = ours.transformer.forward(ours.params, rows, RangeMask(KeyRange(0 * index, seen)))
    inputs = {
        "input_ids": torch.tensor(np.where(index < clean, 3 + index, MASK_ID)),
        "position_ids": torch.tensor(positions),
        "attention_mask": torch.tensor(index < seen.T)[None, None],
    }
    exported = load_theirs(transformers, tidar_jax.export(tmp_path / "in", tmp_path / "out"))
    for model in (theirs, exported):
        np.testing.assert_allclose(ours.transformer.logits(ours.params, hidden), model(**inputs).logits, atol=2e-3)


def load_theirs(transformers, folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("name", SHAPES)
def test_transformers_reads_a_config_that_we_wrote(torch, transformers, tmp_path, monkeypatch, name):
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 100_000)
    monkeypatch.setattr("tidar_jax.storage.export._describes", lambda *_: False)
    theirs = save_theirs(torch, transformers, tmp_path / "in", SHAPES[name])
    exported = load_theirs(transformers, tidar_jax.export(tmp_path / "in", tmp_path / "out"))
    tokens = torch.arange(3, 43)[None]
    inputs = {"input_ids": tokens, "position_ids": 40 * tokens**2, "attention_mask": torch.ones(1, 40)}
    assert torch.equal(exported(**inputs).logits, theirs(**inputs).logits)


def test_transformers_decodes_a_run_from_random_weights(torch, transformers, tmp_path):
    (tmp_path / "text.jsonl").write_text('{"text": "The quick brown fox jumps over the lazy dog."}\n' * 64)
    run = tidar_jax.train(
        {
            "recipe": "full",
            "model": tiny.SMOLLM2,
            "architecture": {"width": 32, "layers": 1, "head_dim": 8, "qk_norm": True},
            "data": {"files": [str(tmp_path / "text.jsonl")], "sequence_length": 32},
            "evaluation": {"held_out": 0},
            "steps": 2,
            "output_dir": str(tmp_path / "run"),
        }
    )
    out, ours = tidar_jax.export(run, tmp_path / "out"), tidar_jax.load(run, dtype="float32")
    theirs, tokenizer = load_theirs(transformers, out), transformers.AutoTokenizer.from_pretrained(out)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": PROMPTS[2]}], add_generation_prompt=True)
    tokens = inputs["input_ids"]
    assert tokens == ours.encode(PROMPTS[2])
    np.testing.assert_allclose(tiny.causal_logits(ours, tokens), theirs(torch.tensor([tokens])).logits[0], atol=1e-5)
    assert load_theirs(transformers, tidar_jax.export(run, tmp_path / "16", dtype="bfloat16")).dtype == torch.bfloat16


def test_logit_processing(torch, transformers):
    generator = np.random.default_rng(0)
    process = jax.jit(
        lambda logits, seen, sampling: (sampler := tiny.sampler(sampling)).restrict(sampler.penalize(logits, seen))
    )
    for _ in range(300):
        logits, history = np.float32(3 * generator.standard_normal(200)), generator.integers(0, 200, 30)
        penalty, temperature, top_p, min_p = generator.uniform([0.7, 0.2, 0.05, 0], [2, 2, 1, 0.1]).tolist()
        top_k = int(generator.integers(1, 250))
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(penalty),
                transformers.TemperatureLogitsWarper(temperature),
                transformers.TopKLogitsWarper(top_k),
                transformers.TopPLogitsWarper(top_p),
                transformers.MinPLogitsWarper(min_p),
            ]
        )
        expected = processors(torch.tensor(history)[None], torch.tensor(logits)[None])[0].softmax(-1)
        config = GenerationConfig(
            repetition_penalty=penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p
        )
        actual = process(logits, np.isin(np.arange(200), history), Sampling.create(config))
        np.testing.assert_allclose(jax.nn.softmax(actual), expected, atol=1e-5)


def test_smollm2(torch, transformers, optimized):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOLLM2, dtype=torch.float32)
    tokenizer, ours = (
        transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM2),
        tidar_jax.load(tiny.SMOLLM2, dtype="float32"),
    )
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        expected = theirs.generate(**inputs, max_new_tokens=48, do_sample=False)
        result = ours.generate(prompt, method="ar", max_new_tokens=48)
        assert result.prompt_token_ids + result.token_ids == expected[0].tolist()

    start, continuation = len(result.prompt_token_ids), tokenizer.encode("She has 36 pears.")
    log_chances = theirs(torch.tensor([result.prompt_token_ids + continuation])).logits[0, start - 1 :].log_softmax(-1)
    likelihood = log_chances[range(len(continuation)), continuation].sum().item()
    assert ours.score(prompt, "She has 36 pears.") == pytest.approx(likelihood, abs=1e-3)

    sampled = tidar_jax.load().generate(prompt, temperature=1, seed=0, max_new_tokens=48, logprobs=True, rows=6)
    logits = theirs(torch.tensor([sampled.prompt_token_ids + sampled.token_ids[:-1]])).logits[0, start - 1 :]
    expected = logits.log_softmax(-1)[range(len(logits)), sampled.token_ids].tolist()
    assert sampled.logprobs == pytest.approx(expected, abs=1e-3) and sampled.forwards < len(expected)
