"""Drafting with no training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from tidar_jax.decoding.drafters import LookupDrafter, _top_k_by_rank
from tidar_jax.model.draft_head import NO_TOKEN
from tidar_jax.ops.device import Execution

CYCLE = list(range(10, 30))
ONE_AT_A_TIME = {"batch_size": 1, "max_new_tokens": 18}


def test_a_model_with_no_drafter_copies_from_its_prompt(base):
    result = tiny.reciting(base, CYCLE).generate([*CYCLE, 10], **ONE_AT_A_TIME)
    assert result.token_ids == CYCLE[1:19] and result.forwards <= 4


def test_what_one_request_met_is_drafted_for_the_next_but_not_in_another_call(base):
    model = tiny.reciting(base, CYCLE)
    first, second = model.generate([[10], [10]], **ONE_AT_A_TIME)
    assert first.token_ids == second.token_ids == CYCLE[1:19]
    assert first.forwards == 18 and second.forwards <= 9
    assert model.generate([10], **ONE_AT_A_TIME).forwards == 18


@pytest.mark.parametrize(
    "where", [lambda model: model, pytest.param(tiny.as_on_an_accelerator, marks=pytest.mark.slow)]
)
def test_it_gives_plain_decodings_ids(base, where):
    prompts, saved = ["abc abc ab", "1 + 1 + 1", "a"], 0
    for sampling in {}, {"temperature": 0.4, "top_k": 4, "seed": 1, "repetition_penalty": 1.1}:
        options = {"batch_size": 1, "max_new_tokens": 60, **sampling}
        drafted = where(base).generate(prompts, rows=8, **options)
        for result, plain in zip(drafted, base.generate(prompts, method="ar", **options), strict=True):
            assert result.token_ids == plain.token_ids
            saved += plain.forwards - result.forwards
    assert saved > 10


def test_the_first_row_with_a_token_is_the_one_remembered():
    drafter, logits = LookupDrafter(), jnp.float32([np.roll(np.arange(6), -shift) for shift in range(3)])
    memory = drafter.remember(jax.device_put(drafter.empty_memory(6)), jnp.array([2, 2, NO_TOKEN]), logits, Execution())
    assert memory.tokens[2].tolist() == [5, 4, 3, 2]
    assert (np.delete(memory.tokens, 2, 0) == NO_TOKEN).all()


def test_ranking_breaks_ties_as_top_k_does():
    values = jnp.float32(np.random.default_rng(0).integers(9, size=40))
    jax.tree.map(np.testing.assert_array_equal, _top_k_by_rank(values, 12), tuple(jax.lax.top_k(values, 12)))
