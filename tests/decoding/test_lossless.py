"""Every lossless method gives the ids of plain decoding."""

import dataclasses

import numpy as np
import pytest
import tiny
from tiny import EOS, METHODS, K

import tidar_jax
from tidar_jax.config.decoding import GenerationConfig

SLOW_METHODS = [pytest.param({"method": method}, marks=pytest.mark.slow) for method in METHODS]


@pytest.fixture(scope="module")
def kernels(model):
    return model.on_cpu_kernels()


@pytest.fixture(scope="module")
def accelerated(model):
    return tiny.as_on_an_accelerator(model)


def random_case(seed):
    generator = np.random.default_rng(seed)
    options = {"max_new_tokens": int(generator.integers(1, 40)), "seed": seed}
    if seed % 3:
        options["temperature"] = float(generator.choice([0.3, 1.0, 2.5]))
    extras = {"top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.4, "stop": ["e", "ab"]}
    options |= {name: value for name, value in extras.items() if generator.random() < 0.3}
    return generator.integers(3, tiny.VOCAB, generator.integers(1, 150)).tolist(), options


def assert_same(result, plain):
    assert (result.token_ids, result.text, result.finish_reason) == (plain.token_ids, plain.text, plain.finish_reason)
    assert len(result.tokens_per_pass) == len(result.rows_per_pass) == result.forwards
    assert sum(result.tokens_per_pass) == len(result.token_ids)
    assert min(result.tokens_per_pass) >= 1


@pytest.mark.parametrize(
    "how",
    [
        *({"method": method} for method in METHODS),
        {"method": "anchor_lw", "block_size": 2},
        {"method": "anchor_bss", "block_size": 3, "plain_drafts": True},
        {"rows": 2},
        {"rows": 37},
    ],
    ids=str,
)
def test_own_drafts_give_the_base_models_ids(base, model, how):
    saved = 0
    for seed in range(24):
        prompt, options = random_case(seed)
        plain, result = base.generate(prompt, method="ar", **options), model.generate(prompt, **options, **how)
        assert_same(result, plain)
        assert plain.tokens_per_pass == [1] * len(plain.token_ids)
        saved += plain.forwards - result.forwards
    assert saved > 0


@pytest.mark.parametrize(
    "how", [{"method": "ar"}, pytest.param({"batch_size": 3}, marks=pytest.mark.slow), *SLOW_METHODS], ids=str
)
def test_the_cpu_kernels_give_the_references_ids(base, kernels, how):
    for seed in range(12):
        (prompt, options), other = random_case(seed), random_case(seed + 1)[0]
        results = kernels.generate([prompt, other, [4]], **{"batch_size": 1, **how}, **options)
        for result, plain in zip(
            results, base.generate([prompt, other, [4]], method="ar", batch_size=1, **options), strict=True
        ):
            assert_same(result, plain)


@pytest.mark.parametrize(
    "how",
    [
        {"rows": 5},
        *(pytest.param({"method": name}, marks=pytest.mark.slow) for name in ("ar", "tidar", "unanchored")),
        pytest.param({"rows": 37, "batch_size": 3}, marks=pytest.mark.slow),
        *(
            pytest.param({"method": name}, marks=pytest.mark.exhaustive)
            for name in ("anchor_bss", "anchor_lw", "adaptive")
        ),
    ],
    ids=str,
)
def test_an_accelerators_step_gives_the_same_ids(base, accelerated, how):
    saved = 0
    for seed in range(24):
        (prompt, options), other = random_case(seed), random_case(seed + 1)[0]
        results = accelerated.generate([prompt, other, [4]], **{"batch_size": 1, **how}, **options)
        for result, plain in zip(
            results, base.generate([prompt, other, [4]], method="ar", batch_size=1, **options), strict=True
        ):
            assert_same(result, plain)
            saved += plain.forwards - result.forwards
    assert (saved > 0) == (how != {"method": "ar"})


@pytest.mark.parametrize("how", [{"method": "anchor_bss"}, {"rows": 11}], ids=str)
def test_the_papers_bidirectional_blocks_give_the_same_ids(base, how):
    paper = dataclasses.replace(tiny.DRAFTER, block_attention="bidirectional", drop_first=0, head_width=0)
    model = tiny.with_drafter(base, paper)
    for seed in range(12):
        prompt, options = random_case(seed)
        assert_same(model.generate(prompt, **options, **how), base.generate(prompt, method="ar", **options))


@pytest.mark.parametrize(
    ("method", "on"),
    [*((method, "model") for method in METHODS), pytest.param("anchor_lw", "accelerated", marks=pytest.mark.slow)],
)
def test_forced_drafts_are_accepted_exactly_as_far_as_they_are_right(base, request, force_drafts, method, on):
    model = request.getfixturevalue(on)
    cases = [random_case(seed) for seed in range(100, 108)]
    for (prompt, options), plain in [(case, base.generate(case[0], method="ar", **case[1])) for case in cases]:
        for right in range(K):
            force_drafts([plain], [right])
            result = model.generate(prompt, method=method, **options)
            assert_same(result, plain)
            assert set(result.tokens_per_pass[:-1]) <= {right + 1}


@pytest.mark.parametrize(
    ("method", "rows"), [("ar", 1), ("tidar", K + K * K), ("anchor_bss", K + K * K), ("anchor_lw", K * K)]
)
def test_rows_of_a_pass(model, method, rows):
    assert set(model.generate([5, 6], method=method, max_new_tokens=9).rows_per_pass) == {rows}


def test_unanchored_recovers_after_each_miss(model):
    result = model.generate([5, 6], method="unanchored", max_new_tokens=120, temperature=3.0, seed=2)
    assert set(result.rows_per_pass) == {1 + K, K + K * K}
    recovered = [n for n, rows in zip(result.tokens_per_pass, result.rows_per_pass, strict=True) if rows == 1 + K]
    assert set(recovered) == {1}


def test_beta_zero_takes_each_token_from_a_first_mask(model):
    table = np.eye(tiny.ROWS)[np.full(tiny.ROWS, 7)]
    table[9] = 3 * np.eye(tiny.ROWS)[8]
    mixed = tiny.masks_like(tiny.bigram(model, table), 9)  # the causal rows say 7, and the masks 8
    for beta, token in [(1.0, 7), (0.8, 7), (0.7, 8), (0.0, 8)]:
        assert mixed.generate([5], method="tidar", beta=beta, max_new_tokens=6).token_ids == [token] * 6


@pytest.mark.slow
def test_rows_of_a_batch_do_not_drift(model, force_drafts):
    prompts, seeds = [[7], [9, 8, 7, 6, 5], list(range(10, 27))], [11, 12, 13]
    options = {"max_new_tokens": 20, "temperature": 0.9}

    def alone(prompt, seed):
        return model.generate(prompt, method="ar", seeds=[seed], **options)

    seeds[2] = next(seed for seed in range(5000) if alone(prompts[2], seed).token_ids == [EOS])
    solo = [alone(prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
    force_drafts(solo, [K, 0, K])
    together = model.generate(prompts, method="anchor_lw", seeds=seeds, **options)
    for result, plain in zip(together, solo, strict=True):
        assert_same(result, plain)
    assert [max(result.tokens_per_pass) for result in together] == [K, 1, 1]


@pytest.mark.parametrize(
    "method", [*(pytest.param(name, marks=pytest.mark.slow) for name in ("anchor_lw", "unanchored")), "adaptive"]
)
def test_waiting_prompts_take_over_finished_rows(base, model, method):
    prompts = [[4, 5, 6, *random_case(seed)[0]] for seed in range(10)] + [[4, 5], [4], [4, 5, 6, 7]]
    options = {"max_new_tokens": 25, "temperature": 1.5, "stop": "e"}
    together = model.generate(prompts, method=method, batch_size=3, seeds=range(13), **options)
    for seed, (prompt, result) in enumerate(zip(prompts, together, strict=True)):
        assert_same(result, base.generate(prompt, method="ar", seeds=[seed], **options))


def test_a_repeated_prompt_gets_different_samples_and_a_repeated_seed_the_same(model):
    def sample():
        results = model.generate([[5, 6]] * 3, method="anchor_lw", temperature=2.0, max_new_tokens=12, seed=0)
        return [tuple(result.token_ids) for result in results]

    assert len(set(sample())) == 3
    assert sample() == sample()


def test_the_functional_core_matches_generate_and_donates_its_state(model):
    config = GenerationConfig(max_new_tokens=10, temperature=1.0, seed=0)
    state = tidar_jax.prefill(model.params, model.decoder(method="anchor_lw"), [[5, 6, 7]], config)
    assert state.cache.length.tolist() == [3]
    assert state.output(0) == []
    while state.running.any():
        before, state = state, tidar_jax.step(model.params, state)
        assert before.cache.layers[0].keys.is_deleted()
    plain = model.generate([5, 6, 7], method="ar", max_new_tokens=10, temperature=1.0, seed=0)
    assert state.output(0) == plain.token_ids


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_each_token_is_within_rounding_of_the_best(folder, base, dtype):
    prompt = [5, 6, 7]
    narrow = tiny.with_drafter(tidar_jax.load(folder, dtype=dtype, attention="xla")).on_cpu_kernels()
    tokens = narrow.generate(prompt, rows=8, max_new_tokens=30).token_ids
    logits = tiny.causal_logits(base, prompt + tokens)[len(prompt) - 1 : -1, : tiny.VOCAB]
    assert (logits.max(-1) - logits[np.arange(len(tokens)), tokens]).max() < 0.02 * np.abs(logits).max()
