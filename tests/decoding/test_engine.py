"""Requests join and leave a running batch, and users bring drafters and methods of their own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import tidar_jax
from tests.decoding.test_lossless import assert_same, random_case
from tidar_jax import Draft, Drafter, InputError, Layout, Method

OPTIONS = {"method": "anchor_lw", "batch_size": 3}


def results_of(engine):
    return {
        update.index: update.result for _ in iter(lambda: len(engine), 0) for update in engine.step() if update.result
    }


def test_requests_that_join_late_with_their_own_settings_each_get_what_they_would_alone(base, model):
    engine, cases, texts, results = model.engine(256, **OPTIONS), [random_case(seed) for seed in range(18)], {}, {}
    for prompt, options in cases:
        texts[engine.submit(prompt, **options)] = ""
        for update in engine.step(2):
            texts[update.index] += update.text
            results[update.index] = update.result
    while len(engine):
        for update in engine.step():
            texts[update.index] += update.text
            results[update.index] = update.result
    for index, (prompt, options) in enumerate(cases):
        assert_same(results[index], plain := base.generate(prompt, method="ar", **options))
        assert (texts[index], results[index].seed) == (plain.text, plain.seed)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_cancelled_request_frees_its_slot_and_harms_no_other(model, batch_size):
    talker = tiny.reciting(model, list(range(3, 60)))
    engine = talker.engine(256, **OPTIONS | {"batch_size": batch_size}, max_new_tokens=40)
    first, *others, last = (engine.submit([start]) for start in range(3, 8))
    engine.step(), engine.step()
    assert engine.cancel(first) and engine.cancel(last) and not engine.cancel(first)
    outputs = {index: result.token_ids for index, result in results_of(engine).items()}
    assert outputs == {index: list(range(4 + index, 44 + index)) for index in others}
    assert engine.step() == []


def test_a_request_whose_logits_overflow_fails_alone(model):
    talker = tiny.reciting(model, list(range(3, 30)))
    weights = talker.params["params"]
    talker.params["params"] = weights | {"embedding": weights["embedding"].at[50].set(np.nan)}
    engine = talker.engine(256, **OPTIONS, max_new_tokens=5)
    broken, sound = engine.submit([50]), engine.submit([3])
    assert [(update.index, "not finite" in update.error) for update in engine.step()] == [(broken, True)]
    later = engine.submit([4])  # into the slot that was spoilt
    outputs = {index: result.token_ids for index, result in results_of(engine).items()}
    assert outputs == {sound: [4, 5, 6, 7, 8], later: [5, 6, 7, 8, 9]}


@pytest.mark.parametrize(("stop", "seconds", "passes"), [([], 0.01, 15), (["zzzzz"], 0.01, 5), (["zzzzz"], 0.2, 1)])
def test_on_the_cpu_kernels_the_clock_paces_visits_to_the_host(folder, stop, seconds, passes):
    model = tidar_jax.load(folder)
    model.tokenizer.eos_ids = ()
    engine = model.engine(64, batch_size=1, method="ar")
    engine.submit("a", stop=stop, max_new_tokens=40)
    while not engine.step():
        pass
    engine._batches[1].seconds_per_pass = seconds
    assert [len(update.token_ids) for update in engine.step()] == [passes]


def test_sampled_requests_get_fresh_seeds(model):
    engine = model.engine(256, **OPTIONS, temperature=2, max_new_tokens=9)
    engine.submit([5]), engine.submit([5])
    assert len({result.seed for result in results_of(engine).values()}) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_new_tokens": 300}, "max_length is 64"), ({"rows": 4}, "a whole engine"), ({"top_p": 2}, "top_p")],
)
def test_a_bad_request_is_refused_and_not_queued(model, options, message):
    engine = model.engine(64, **OPTIONS)
    with pytest.raises(InputError, match=message):
        engine.submit([5], **options)
    assert len(engine) == 0


@dataclasses.dataclass(frozen=True)
class Counting(Drafter):
    def propose(self, context):
        return Draft.chain(context.tokens[context.length] + jnp.arange(4), jnp.ones(4))


@dataclasses.dataclass(frozen=True)
class Careless(Drafter):
    """A wrong anchor, too many nodes, unknown tokens, parents after their children, and no probabilities."""

    def propose(self, context):
        likely = jax.lax.top_k(context.block.logits[context.last_row], 12)[1]
        tokens, parents = jax.random.randint(jax.random.key(context.length), (2, 12), -3, jnp.array([[999], [14]]))
        return Draft(jnp.where(tokens % 3, likely, tokens), parents, jnp.full(12, jnp.nan), False)


class Scrambled(Method):
    """Rows for any nodes and slots, some of which do not exist."""

    budgets, nodes, block_size = (9,), 6, tiny.K

    def layout(self, draft, rows):
        nodes, slots, in_place = jax.random.randint(jax.random.key(draft.tokens.sum()), (3, rows), -2, 8)
        return Layout(jnp.where(in_place > 0, jnp.arange(rows), nodes), jnp.where(in_place > 0, -1, slots))


def test_a_users_drafter_needs_no_masks_and_its_right_drafts_are_accepted(base):
    result = tiny.reciting(base, list(range(3, 60))).generate([3], drafter=Counting(), rows=6, max_new_tokens=20)
    assert (result.token_ids, result.tokens_per_pass) == (list(range(4, 24)), [4] * 5)


@pytest.mark.parametrize("on", [lambda model: model, pytest.param(tiny.as_on_an_accelerator, marks=pytest.mark.slow)])
def test_no_drafter_or_method_can_change_the_tokens(base, model, on):
    model, method, saved = on(model), Scrambled(), 0
    for prompt, options in map(random_case, range(24)):
        result = model.generate(prompt, method=method, drafter=Careless(), **options)
        assert_same(result, plain := base.generate(prompt, method="ar", **options))
        saved += plain.forwards - result.forwards
    assert saved > 0


def test_a_method_cannot_use_masks_that_the_model_lacks(base):
    with pytest.raises(InputError, match=f"blocks of {tiny.K} masks, and the model 0"):
        base.generate([5], method=Scrambled())
