"""What is sampled, and how often."""

import collections
import dataclasses
import itertools

import jax
import numpy as np
import pytest
import scipy.stats
import tiny

import tidar_jax
from tidar_jax import InputError
from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.decoding.state import Sampling
from tidar_jax.decoding.verification import InUse, Sampler
from tidar_jax.ops.device import Execution

FIRST = 10  # the tests' vocabularies start here, clear of the EOS ids


def over(model, logits):
    """A bigram model over a few tokens from FIRST."""
    table, count = np.full((tiny.ROWS, tiny.ROWS), -100.0), np.shape(logits)[-1]
    table[FIRST : FIRST + count, FIRST : FIRST + count] = logits
    return tiny.bigram(model, table)


def draw(model, count, tokens, **options):
    options = {"seed": 0} | options
    results = model.generate([[FIRST]] * count, max_new_tokens=tokens, temperature=1.0, batch_size=32, **options)
    return results, collections.Counter(tuple(token - FIRST for token in result.token_ids) for result in results)


@pytest.mark.slow
def test_three_tokens_follow_the_enumerated_joint(model):
    chances = np.random.default_rng(0).dirichlet([8] * 4, size=4)
    results, counts = draw(tiny.masks_like(over(model, np.log(chances)), FIRST), 3000, 3, method="anchor_lw")
    outcomes = list(itertools.product(range(4), repeat=3))
    expected = [3000 * chances[0, a] * chances[a, b] * chances[b, c] for a, b, c in outcomes]
    assert scipy.stats.chisquare([counts[outcome] for outcome in outcomes], expected).pvalue > 0.01
    assert sum(result.forwards < 3 for result in results) > 300  # drafts did take part


def test_top_k_renormalises(model):
    _, counts = draw(over(model, np.log([0.5, 0.3, 0.2])), 1500, 1, method="anchor_lw", top_k=2)
    assert set(counts) == {(0,), (1,)}
    assert scipy.stats.binomtest(counts[(0,)], 1500, 0.625).pvalue > 0.01


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_k": 9}, [0.5, 0.3, 0.2]),
        ({"top_p": 0.75}, [0.625, 0.375, 0]),
        ({"top_p": 0.01}, [1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0]),
        ({"temperature": 0.5}, np.array([25, 9, 4]) / 38),
    ],
)
def test_restrictions(options, expected):
    sampling = Sampling.create(GenerationConfig(**{"temperature": 1.0, **options}))
    restricted = jax.jit(lambda logits, sampling: tiny.sampler(sampling).restrict(logits))(
        np.log(np.float32([0.5, 0.3, 0.2])), sampling
    )
    np.testing.assert_allclose(jax.nn.softmax(restricted), expected, atol=1e-6)


@pytest.mark.parametrize(("prompt", "expected"), [(2, [0, 1, 0]), (0, [1, 0, 0])])
def test_the_penalty_sees_tokens_accepted_in_the_same_pass(model, force_drafts, prompt, expected):
    constant = over(model, [2.0, 1.5, 0.0])
    options = {"max_new_tokens": 3, "method": "anchor_lw"}
    unpenalized = constant.generate([FIRST + prompt], **options)
    penalized = dataclasses.replace(unpenalized, token_ids=[FIRST + token for token in expected])
    assert unpenalized.token_ids == [FIRST] * 3
    for drafts in (unpenalized, penalized):
        force_drafts([drafts], [tiny.K])
        result = constant.generate([FIRST + prompt], repetition_penalty=2.0, **options)
        assert result.token_ids == penalized.token_ids
    assert result.forwards == 1


def test_drafts_are_ranked_with_the_noise_that_judges_them(model):
    uniform = tiny.masks_like(over(model, np.zeros(8)), FIRST)
    options = {"method": "anchor_bss", "block_size": 3, "plain_drafts": True, "seed": 0}
    assert uniform.generate([FIRST], temperature=0.7, max_new_tokens=30, **options).tokens_per_pass == [3] * 10


@pytest.mark.parametrize("temperature", [0.0, 5.0])
@pytest.mark.parametrize("method", ["ar", "tidar", "adaptive"])
def test_padded_vocabulary_rows_are_never_emitted(model, method, temperature):
    logits = np.zeros(tiny.ROWS)
    logits[[tiny.EOS, tiny.OTHER_EOS, 5, 63]] = -100, -100, 1, 100
    tokens = (
        tiny.bigram(model, logits)
        .generate([5], method=method, temperature=temperature, max_new_tokens=50, seed=0)
        .token_ids
    )
    assert len(tokens) == 50 and max(tokens) < tiny.VOCAB


def test_generation_configs_sampling_defaults_are_not_applied(base):
    assert (
        len({tuple(base.generate([5], method="ar", seed=seed, max_new_tokens=8).token_ids) for seed in range(4)}) == 1
    )


@pytest.mark.parametrize("method", ["ar", "adaptive"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_logits_are_an_error(model, method, value):
    logits = np.zeros(tiny.ROWS)
    logits[7] = value
    with pytest.raises(InputError, match="not finite"):
        tiny.bigram(model, logits).generate([5], method=method)


def test_float16_survives_scores_and_norms_that_it_cannot_hold(folder):
    model = tidar_jax.load(folder, dtype="float16", attention="xla")
    weights = model.params["params"]
    weights["embedding"] *= 1000  # its squares overflow
    weights["layer_0"]["qkv"]["weight"] *= 300  # and so do the scores
    # An accelerator's path, which keeps activations in float16.
    execution = dataclasses.replace(model.transformer.execution, platform="gpu")
    narrow = dataclasses.replace(model, transformer=model.transformer.clone(execution=execution))
    tokens = [5, 6, 7, 8, 9]
    np.testing.assert_allclose(tiny.causal_logits(narrow, tokens), tiny.causal_logits(model, tokens), atol=0.05)
    assert len(narrow.generate(tokens, max_new_tokens=2, method="ar").token_ids) == 2


def test_a_shortlist_of_a_large_vocabulary_samples_as_all_of_it_does():
    settings = [
        {"temperature": 1.0, "top_k": 64, "top_p": 0.95},
        {"temperature": 1.0, "top_p": 0.8, "repetition_penalty": 2.0},
        {"temperature": 3.0, "top_p": 0.9},  # which keeps more than a shortlist
        {"temperature": 3.0, "top_k": 900, "top_p": 0.3},
        {"temperature": 9.0, "top_k": 20},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 0.0},
    ] * 16
    sampling = jax.tree.map(lambda *each: np.stack(each), *(Sampling.create(GenerationConfig(**x)) for x in settings))
    logits = np.random.default_rng(0).normal(0, 4, (len(settings), 3000)).astype(np.float32)
    logits[4::7] = logits[4::7].clip(max=3)  # more ties for the best than a shortlist holds

    def sample(platform):
        def one(its_own, logits, position):
            sampler = Sampler(its_own, np.uint32([0, 0]), InUse.of(sampling), Execution(platform))
            return sampler.sample(logits, np.arange(3000) % 2 == 0, position, with_logprob=True)

        return jax.jit(jax.vmap(one))(sampling, logits, np.arange(len(settings)))

    (tokens, logprobs), expected = sample("cpu"), sample("gpu")
    np.testing.assert_array_equal(tokens, expected[0])
    np.testing.assert_allclose(logprobs, expected[1], atol=1e-5)
