"""A few of the random cases."""

import dataclasses

import pytest
import random_cases


@pytest.mark.parametrize("program", [0, *(pytest.param(program, marks=pytest.mark.slow) for program in (3, 4))])
def test_random_cases_give_the_ids_of_plain_decoding(base, program):
    counts = random_cases.check(base.tokenizer, program, cases=40)
    assert counts["accepted"] > 20 and counts["ties"] == 0


@pytest.mark.parametrize(
    ("program", "family"),
    [
        pytest.param(program, family, marks=pytest.mark.slow if program == 2 * index else pytest.mark.exhaustive)
        for index, family in enumerate(["gemma4", "gemma3", "mistral"])
        for program in range(7)
    ],
)
def test_in_each_family_with_windows_too(base, program, family):
    counts = random_cases.check(base.tokenizer, program, cases=20, family=family)
    assert counts["accepted"] > 0 and counts["ties"] == 0


def test_a_wrong_token_does_not_pass_for_a_tie(base):
    plain = base.generate("a", method="ar", max_new_tokens=3)
    wrong = dataclasses.replace(plain, token_ids=[plain.token_ids[0], plain.token_ids[1] ^ 1, 5])
    assert not random_cases.is_tie(base, plain, wrong, {"seed": 0})
