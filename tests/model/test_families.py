"""Each family with sliding windows, from its folder through training, rollouts and batches to an export."""

import itertools
import json

import jax
import numpy as np
import pytest
import tiny

import tidar_jax
from tests.decoding.test_rollouts import PADDED, assert_logprobs, rollouts

TOKENS = list(range(3, 40))


IN_CI, TOO_LONG = pytest.mark.slow, pytest.mark.exhaustive
FAMILIES = [pytest.param(family, marks=IN_CI if family == "gemma4" else TOO_LONG) for family in tiny.WINDOWED]
each_family = pytest.mark.parametrize("windowed", FAMILIES, indirect=True)


@pytest.fixture
def windowed(request, tmp_path):
    return tiny.write_model(tmp_path / "base", **tiny.WINDOWED[request.param])


@pytest.mark.parametrize(
    ("windowed", "recipe"),
    [
        pytest.param(*case, marks=IN_CI if case == ("gemma4", "adapter") else TOO_LONG)
        for case in itertools.product(tiny.WINDOWED, ["adapter", "full"])
    ],
    indirect=["windowed"],
)
def test_a_run_learns_exports_and_drafts(windowed, tmp_path, recipe):
    (tmp_path / "text.jsonl").write_text((json.dumps({"text": "the quick brown fox jumps"}) + "\n") * 64)
    run = tidar_jax.train(
        {
            "recipe": recipe,
            "model": str(windowed),
            "output_dir": str(tmp_path / "run"),
            "data": {"files": [str(tmp_path / "text.jsonl")], "sequence_length": 32},
            "drafter": {"head_width": 0},
            "optimizer": {"learning_rate": 0.01},
            "evaluation": {"held_out": 0},
            "steps": 30,
            "log_every": 10,
        }
    )
    first, *_, last = (json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < 0.8 * first["loss"]
    trained, exported = (
        tidar_jax.load(each, dtype="float32") for each in (run, tidar_jax.export(run, tmp_path / "out"))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), trained.weights(), exported.weights())
    plain, drafted = (trained.generate(TOKENS, max_new_tokens=30, **how) for how in ({"method": "ar"}, {"rows": 8}))
    assert plain.token_ids == drafted.token_ids


@each_family
def test_a_batch_of_rollouts_has_the_trainers_logprobs(windowed):
    model = tidar_jax.load(windowed, dtype="float32", attention="xla")
    result = rollouts(model, model.weights(), method="ar")
    assert result.lengths.max() > 2 * model.transformer.config.window
    for prompt, tokens, raw, sampled, length in list(zip(PADDED, *result[:4], strict=True))[:3]:
        assert_logprobs(model, prompt[prompt > 0], tokens[:length], raw[:length], sampled[:length])


@each_family
def test_requests_that_join_and_share_a_prefix_get_their_own_ids(windowed):
    model, prompts = tidar_jax.load(windowed), [TOKENS, TOKENS[:30], TOKENS[5:]]
    engine, ended = model.engine(128, batch_size=2, prefix=model.prefix_cache(10**7), max_new_tokens=20), {}
    indices = [engine.submit(prompt) for prompt in prompts]
    while len(engine):
        ended |= {update.index: update.result for update in engine.step() if update.result}
    assert ended[indices[1]].cached_tokens == 29
    alone = [model.generate(prompt, max_new_tokens=20).token_ids for prompt in prompts]
    assert [ended[index].token_ids for index in indices] == alone
