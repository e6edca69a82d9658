"""What RL needs: log-probabilities, several answers, new weights, a shared prefix cache and a pure function."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
import scipy
import tiny

import tidar_jax
from tidar_jax.cli.main import main
from tidar_jax.model.weights import unstack_layers
from tidar_jax.storage.drafter_file import write_drafter
from tidar_jax.storage.pretrained import read_base

SAMPLED = {"temperature": 0.7, "top_k": 9, "seed": 3, "max_new_tokens": 20, "top_logprobs": 2}


@pytest.fixture(scope="module")
def on_kernels(model):
    return model.on_cpu_kernels()


def logits_of(model, prompt, tokens):
    """By the trainer's forward pass."""
    return tiny.causal_logits(model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]


def assert_logprobs(model, prompt, tokens, raw, sampled):
    logits, index = logits_of(model, prompt, tokens), np.arange(len(tokens))
    np.testing.assert_allclose(raw, scipy.special.log_softmax(logits, -1)[index, tokens], atol=1e-4)
    known = logits[:, : tiny.VOCAB] / SAMPLED["temperature"]
    kept = np.where(known >= np.sort(known)[:, -SAMPLED["top_k"], None], known, -np.inf)
    np.testing.assert_allclose(sampled, scipy.special.log_softmax(kept, -1)[index, tokens], atol=1e-4)


def test_logprobs_are_the_forward_passes_and_the_same_bits_with_drafting(model, on_kernels, force_drafts):
    plain = on_kernels.generate("hello", method="ar", **SAMPLED)
    assert_logprobs(model, plain.prompt_token_ids, plain.token_ids, plain.logprobs, plain.sampled_logprobs)
    logits = scipy.special.log_softmax(logits_of(model, plain.prompt_token_ids, plain.token_ids), -1)[:, : tiny.VOCAB]
    tokens, values = np.moveaxis(plain.top_logprobs, 2, 0)
    np.testing.assert_array_equal(tokens, np.argsort(-logits)[:, :2])
    np.testing.assert_allclose(values, -np.sort(-logits)[:, :2], atol=1e-4)

    force_drafts([plain], [2])
    updates = list(on_kernels.updates("hello", method="anchor_lw", **SAMPLED))
    drafted = updates[-1].result
    assert drafted.forwards < plain.forwards / 2
    for name in ("token_ids", "logprobs", "sampled_logprobs", "top_logprobs"):
        assert getattr(drafted, name) == getattr(plain, name)
    assert [value for update in updates for value in update.logprobs] == plain.logprobs


@pytest.mark.slow
def test_an_accelerators_step_gives_them_too(model, force_drafts):
    plain = model.generate("hello", method="ar", **SAMPLED)
    force_drafts([plain], [2])
    result = tiny.as_on_an_accelerator(model).generate("hello", method="anchor_lw", **SAMPLED)
    assert_logprobs(model, result.prompt_token_ids, result.token_ids, result.logprobs, result.sampled_logprobs)


def test_n_answers_differ_repeat_and_share_one_reading_of_the_prompt(base):
    options = {"temperature": 1.0, "seed": 1, "max_new_tokens": 12, "batch_size": 3}
    groups = base.generate(["hello", "1 + 2"], method="ar", n=3, **options)
    assert [[result.cached_tokens for result in group[1:]] for group in groups] == [
        [len(groups[0][0].prompt_token_ids) - 1] * 2
    ] * 2
    assert len({result.text for group in groups for result in group}) == 6
    assert [result.text for result in base.generate("hello", method="ar", n=3, **options)] == [
        result.text for result in groups[0]
    ]
    with pytest.raises(tidar_jax.InputError, match="one answer"):
        base.stream("hello", n=2)


@pytest.mark.slow
def test_the_command_has_the_same_flags(folder, base, capsys):
    flags = ["--dtype=float32", "--attention=xla", "--json", "--prompt=hello", "--n=2", "--batch_size=1", "--logprobs"]
    assert main(["decode", f"--model={folder}", *flags, *(f"--{name}={value}" for name, value in SAMPLED.items())]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = base.generate("hello", n=2, batch_size=1, **SAMPLED)
    assert [line["logprobs"] for line in lines] == [result.logprobs for result in expected]


def test_a_weight_update_compiles_nothing_and_gives_the_new_models_logprobs(model, on_kernels, caplog):
    weights = jax.tree.map(lambda x: 1.1 * x, model.weights())
    prefix = on_kernels.prefix_cache()
    before = on_kernels.generate("hello", method="ar", prefix=prefix, **SAMPLED)
    with jax.log_compiles():
        after = on_kernels.with_weights(weights).generate("hello", method="ar", prefix=prefix, **SAMPLED)
    assert "Compiling" not in caplog.text
    assert after.cached_tokens == 0 and after.logprobs != before.logprobs
    changed = dataclasses.replace(model, params=unstack_layers(weights))
    assert_logprobs(changed, after.prompt_token_ids, after.token_ids, after.logprobs, after.sampled_logprobs)


def test_a_prefix_cache_keeps_the_latest_prompts_within_its_memory(base):
    def cached_tokens(letter):
        prompt = f"{letter * 60}{next(endings)}"
        result = base.generate(prompt, method="ar", prefix=prefix, max_new_tokens=4, raw=True)
        assert result.token_ids == base.generate(prompt, method="ar", max_new_tokens=4, raw=True).token_ids
        assert prefix.nbytes <= prefix.max_bytes
        return result.cached_tokens

    one = 2 * 2 * 2 * 256 * 16 * 4  # keys and values, layers, heads, capacity, head_dim, bytes
    prefix, endings = base.prefix_cache(max_bytes=2 * one), iter("0123456789")
    assert [cached_tokens(letter) > 60 for letter in "abcabdbc"] == [0, 0, 0, 1, 1, 0, 1, 0]


def test_a_drafter_drafts_for_a_fine_tune_only_when_asked(model, folder, tmp_path):
    bundle = dataclasses.replace(read_base(str(folder), "float32"), params=model.params, drafter=tiny.DRAFTER)
    write_drafter(drafter := tmp_path / "drafter.safetensors", bundle)
    tuned, options = tiny.write_model(tmp_path / "tuned", seed=5), {"dtype": "float32", "attention": "xla"}
    with pytest.raises(tidar_jax.InputError, match="does not fit"):
        tidar_jax.load(drafter, base=str(tuned), **options)
    drafting, plain = tidar_jax.load(drafter, fine_tune=tuned, **options), tidar_jax.load(tuned, **options)
    jax.tree.map(
        np.testing.assert_array_equal, drafting.weights(), plain.weights() | {"drafter": model.weights()["drafter"]}
    )
    with pytest.raises(tidar_jax.InputError, match="do not fit its settings and its model's shape"):
        tidar_jax.load(drafter, fine_tune=tiny.write_model(tmp_path / "wider", intermediate_size=128))


PADDED = np.array([[0, 0, 5, 6, 7], [9, 8, 7, 6, 5], [4, 0, 0, 0, 0], [0, 0, 0, 0, 0]])


def rollouts(model, weights, prompts=PADDED, **options):
    sampling = {name: SAMPLED[name] for name in ("temperature", "top_k", "max_new_tokens")}
    function = model.rollout_function(**sampling, **options)
    return jax.device_get(jax.jit(lambda *arrays: function(*arrays))(weights, prompts, prompts > 0, jax.random.key(1)))


@pytest.mark.slow
def test_the_pure_function_takes_any_padding_inside_a_callers_jit(model):
    result = rollouts(model, model.weights(), method="ar")
    assert result.lengths[3] == 0 and result.is_finite.all()
    for prompt, tokens, raw, sampled, length in list(zip(PADDED, *result[:4], strict=True))[:3]:
        assert (length == 20 or tokens[length - 1] in model.tokenizer.eos_ids) and not tokens[length:].any()
        assert_logprobs(model, prompt[prompt > 0], tokens[:length], raw[:length], sampled[:length])


@pytest.mark.slow
def test_the_pure_function_drafts_on_the_kernels_with_the_same_bits(on_kernels):
    plain, drafted = (rollouts(on_kernels, on_kernels.params, **how) for how in ({"method": "ar"}, {"rows": 16}))
    jax.tree.map(np.testing.assert_array_equal, plain[:4], drafted[:4])
    assert drafted.forwards.sum() < plain.forwards.sum()


@pytest.mark.slow
def test_an_elastic_engine_moves_requests_between_batches_unchanged(on_kernels):
    options = SAMPLED | {"method": "anchor_lw"}
    engine, results, sizes = on_kernels.engine(256, elastic=True, batch_size=4, **options), {}, []
    caps = {0: 150, 2: 90, 3: 9, 4: 5, 5: 7}  # by the step at which each arrives
    for turn in range(200):
        if turn in caps:
            engine.submit("a" * (turn + 1), max_new_tokens=caps[turn])
        results |= {update.index: update.result for update in engine.step(1)}
        sizes.append(engine._size)
    assert [size for size, _ in itertools.groupby(sizes)] == [1, 2, 4, 2, 1]
    for index, (turn, cap) in enumerate(caps.items()):
        alone = on_kernels.generate("a" * (turn + 1), **options | {"max_new_tokens": cap})
        assert (results[index].token_ids, results[index].logprobs) == (alone.token_ids, alone.logprobs)
