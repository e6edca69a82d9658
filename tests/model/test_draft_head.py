"""What the draft head offers, with a mask and without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tidar_jax.model.draft_head import RULED_OUT, DraftHead, Proposal, prompt_lookup, tokens_before
from tidar_jax.ops.device import Execution

HEAD, TEXT = DraftHead(8, 48, Execution(), name="head", parent=None), np.int32([3, 50, 3, 9, 3])


@jax.jit
def choices(present, verified):
    random, shapes = np.random.default_rng(0), jax.eval_shape(lambda key: HEAD.random_params(key, 6), jax.random.key(0))
    weights = jax.tree.map(lambda x: np.float32(random.normal(0, 0.5, x.shape)), shapes)
    mask = jnp.ones((1, 6)), jnp.int32([[9, 4, 55]]), jnp.float32([[2, 1, 0]])
    recent, embedding = tokens_before(jnp.array(TEXT), jnp.array([5])), jnp.array(random.normal(size=(60, 6)))
    proposal = Proposal(jnp.array([1]), verified + jnp.arange(6.0)[None], *mask, present[None])
    whole = HEAD.score(weights, proposal, recent, prompt_lookup(jnp.array(TEXT), recent, 0, 5), embedding)
    return whole, HEAD.shortlist(*whole)


def chances(tokens, scores):
    is_offered = np.asarray(scores[0, :-1] > RULED_OUT)
    offered, probs = np.asarray(tokens[0])[is_offered].tolist(), np.asarray(jax.nn.softmax(scores[0]))[:-1][is_offered]
    assert len(set(offered)) == len(offered)
    return dict(zip(offered, probs.tolist(), strict=True))


@pytest.mark.parametrize(("present", "rare"), [(True, {50, 55}), (False, {50})])
def test_each_token_is_offered_once_and_the_shortlist_keeps_the_best_with_their_chances(present, rare):
    whole, short = (chances(*each) for each in choices(present, 0.0))
    assert whole.keys() == {*range(48)} | rare
    assert short == pytest.approx({token: whole[token] for token in short}, rel=1e-4)
    assert max(whole, key=whole.get) in short
    assert len(short) <= 20
    assert chances(*choices(present, 1.0)[0]) != pytest.approx(whole, rel=1e-2)
