"""The draft head: a small network that tells each mask what was drafted before it.

A block is computed before the anchor is known, and its masks do not know each other's choices. The head
rescores a mask's best candidates given the tokens now in front of it, and adds its own: the tokens that followed
the same words earlier in the context (prompt lookup), and the commonest tokens. So it can draft where no mask was.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tidar_jax.model.weights import Params, declare
from tidar_jax.ops.device import Execution
from tidar_jax.ops.xla import unit_rms

CANDIDATES = 64
MATCHES = 4
LONGEST_MATCH = 12
NO_TOKEN = -1
RULED_OUT = -1e9
_DEPTHS = 8  # that the head tells apart
_SHORTLIST = 16


class Proposal(NamedTuple):
    """What a pass says about the place `slot` tokens after the anchor.

    `verified` is the hidden state of the row that chose the anchor. The rest is the place's mask row, if `present`.
    """

    slot: Int[Array, " *rows"]
    verified: Float[Array, "*rows width"]
    hidden: Float[Array, "*rows width"]
    tokens: Int[Array, "*rows candidates"]
    logits: Float[Array, "*rows candidates"]
    present: Bool[Array, " *rows"]


class Prepared(NamedTuple):
    """What the head makes of a proposal, whatever is drafted before it."""

    tokens: Int[Array, "*rows candidates"]
    present: Bool[Array, "*rows 1"]
    logits: Float[Array, "*rows candidates"]
    floor: Float[Array, "*rows 1"]
    features: Float[Array, "*rows head_width"]
    embeddings: Float[Array, "*rows candidates width"]


class Matches(NamedTuple):
    """Different tokens that followed the latest tokens earlier on, by longest match and then latest place.

    `matched` is that match's length, or 0 where there are no more. `times` counts matches of any length.
    """

    tokens: Int[Array, "*rows matches"]
    matched: Int[Array, "*rows matches"]
    times: Int[Array, "*rows matches"]


def tokens_before(text: Int[Array, " tokens"], ends: Int[Array, " *rows"], start: Array | int = 0) -> Array:
    """The LONGEST_MATCH tokens before each of `ends`, newest first, and NO_TOKEN before `start`."""
    places = ends[..., None] - 1 - jnp.arange(LONGEST_MATCH)
    return jnp.where(places >= jnp.asarray(start)[..., None], text[places], NO_TOKEN)


def prompt_lookup(
    text: Int[Array, " tokens"], recent: Int[Array, "rows longest_match"], start: ArrayLike, stop: ArrayLike
) -> Matches:
    """Look for each row's `recent` tokens, and a token after them, in `text[start:stop]`."""
    places, padded = jnp.arange(len(text)), jnp.pad(text, (LONGEST_MATCH, 0))
    matching, matched = places < jnp.asarray(stop)[..., None], jnp.zeros((len(recent), len(text)), jnp.int32)
    for back in range(LONGEST_MATCH):
        matching &= padded[LONGEST_MATCH - 1 - back :][: len(text)] == recent[:, back, None]
        matched += matching
    matched = jnp.minimum(matched, places - jnp.asarray(start)[..., None]).clip(0)
    ranks, tokens, best = jnp.where(matched > 0, matched * len(text) + places, 0), [], []
    others = ranks
    for _ in range(MATCHES):
        best.append(others.max(-1))
        tokens.append(jnp.where(best[-1] > 0, text[jax.lax.rem(best[-1], len(text))], 0))
        others = jnp.where(text == tokens[-1][:, None], 0, others)
    looked_up, longest = jnp.stack(tokens, -1), jax.lax.div(jnp.stack(best, -1), len(text))
    times = ((text == looked_up[..., None]) & (ranks[:, None] > 0)).sum(-1)
    # Fused into the concatenations that use it, this sum takes a GPU six times as long.
    return Matches(looked_up, longest, jax.lax.optimization_barrier(jnp.where(longest > 0, times, 0)))


class DraftHead(nn.Module):
    """`vocab` counts the tokens that it scores by itself: the first, since tokenizers number the commonest first."""

    width: int
    vocab: int
    execution: Execution

    @nn.compact
    def prepare(self, proposal: Proposal, embedding: Float[Array, "vocab model_width"]) -> Prepared:
        present = proposal.present[:, None]
        logits = jnp.where(present, proposal.logits - proposal.logits.max(-1, keepdims=True), 0)
        features = self._dense("hidden", jnp.where(present, unit_rms(proposal.hidden), 0), self.width)
        if self.vocab:
            depth = 4 * jax.nn.one_hot(proposal.slot.clip(max=_DEPTHS) - 1, _DEPTHS)
            features += self._dense("verified", jnp.hstack([unit_rms(proposal.verified), depth]), self.width)
        embeddings = unit_rms(self.execution.look_up(embedding, proposal.tokens))
        return Prepared(proposal.tokens, present, logits, logits.min(-1, keepdims=True), features, embeddings)

    @nn.compact
    def __call__(
        self,
        proposal: Proposal | Prepared,
        recent: Int[Array, "rows longest_match"],
        matches: Matches,
        embedding: Float[Array, "vocab model_width"],
    ) -> tuple[Int[Array, "rows choices"], Float[Array, "rows choices+1"]]:
        """The mask's candidates, the matches and the commonest tokens, and their logits, then one for "none of these".

        `proposal` has one entry for each row, or a single entry that all rows share.
        """
        rows, model_width, is_found, dense = len(recent), embedding.shape[1], matches.matched > 0, self._dense
        proposal = proposal if isinstance(proposal, Prepared) else self.prepare(proposal, embedding)
        _, present, logits, floor, features, candidates = proposal

        # A match that the mask also proposed takes over its logit. Any other starts at the lowest.
        same = (proposal.tokens[:, None] == matches.tokens[..., None]) & (present & is_found)[..., None]
        match_logits = jnp.where(same, logits[:, None], floor[..., None]).max(-1)
        measures = jnp.stack([match_logits / 4, jnp.log1p(matches.times), jnp.log1p(matches.matched)], -1)
        evidence = jnp.concatenate([jax.nn.one_hot(matches.matched, LONGEST_MATCH + 1), measures], -1)

        named = unit_rms(self.execution.look_up(embedding, jnp.hstack([recent[:, :2], matches.tokens])))
        summary = evidence.reshape(rows, -1), jnp.broadcast_to(jnp.hstack([present, floor / 4]), (rows, 2))
        x = dense("tokens", named[:, :3].reshape(rows, -1), self.width)
        x += features
        x += dense("facts", jnp.hstack(summary), self.width)
        gate, up = jnp.split(dense("gate_up", unit_rms(x), 2 * self.width), 2, axis=-1)
        x = unit_rms(x + dense("down", nn.silu(gate) * up, self.width))

        # All outputs start at zero, so an untrained head leaves the mask's ranking as it is.
        direction = dense("direction", x, model_width) * model_width**-0.5
        sharpening, none_logit, trust = jnp.split(dense("scalars", x, 2 + evidence.shape[-1]), [1, 2], axis=-1)
        sharpness = 1 + sharpening / 4
        affinity = self.execution.ops.inner(direction.reshape(len(candidates), -1, model_width), candidates)
        proposed = sharpness * logits + affinity.reshape(rows, -1)
        looked_up = sharpness * match_logits + (named[:, 2:] * direction[:, None]).sum(-1)
        tokens = jnp.hstack([jnp.broadcast_to(proposal.tokens, proposed.shape), matches.tokens])
        is_named = jnp.hstack([present & ~same.any(1), is_found])
        scores = jnp.hstack([proposed, looked_up + (evidence * trust[:, None]).sum(-1)])
        scores = jnp.where(is_named, scores, RULED_OUT)
        if self.vocab:
            common = floor + dense("common", x, self.vocab) - math.log(self.vocab)
            taken = jnp.arange(rows)[:, None], jnp.where(is_named, tokens, self.vocab)
            scores = jnp.hstack([scores, common.at[taken].set(RULED_OUT, mode="drop")])
            tokens = jnp.hstack([tokens, jnp.broadcast_to(jnp.arange(self.vocab), common.shape)])
        return tokens, jnp.hstack([scores, floor + 2 * none_logit])

    @nn.nowrap
    def shortlist(self, tokens: Int[Array, "rows choices"], scores: Float[Array, "rows choices+1"]) -> Any:
        """With only a few of the commonest tokens: the best of each residue, which takes no sort."""
        if not self.vocab or self.vocab % _SHORTLIST:
            return tokens, scores
        named, common, none = jnp.split(scores, [-1 - self.vocab, -1], axis=1)
        groups, numbers = common.reshape(len(common), -1, _SHORTLIST), jnp.arange(self.vocab).reshape(-1, _SHORTLIST)
        best = groups.max(1)
        is_best = groups == best[:, None]
        others = (jnp.where(is_best, 0, jnp.exp(groups - best[:, None])).sum(1), jnp.ones_like(none))
        rest = jax.nn.logsumexp(jnp.hstack([best, none]), 1, jnp.hstack(others), keepdims=True)
        chosen = jnp.where(is_best, numbers, 0).max(1)
        return jnp.hstack([tokens[:, : named.shape[1]], chosen]), jnp.hstack([named, best, rest])

    @nn.nowrap
    def _dense(self, name: str, x: Array, outputs: int) -> Array:
        return self.execution.small_matmul(x, declare(self, name, outputs, x.shape[-1]))

    @nn.nowrap
    def prepared(self, weights: Params, proposal: Proposal, embedding: Array) -> Any:
        return self.apply({"drafter": weights}, proposal, embedding, method="prepare")

    @nn.nowrap
    def score(self, weights: Params, proposal: Any, recent: Array, matches: Matches, embedding: Array) -> Any:
        return self.apply({"drafter": weights}, proposal, recent, matches, embedding)

    @nn.nowrap
    def random_params(self, key: Array, model_width: int) -> Params:
        embedding, zero = jnp.zeros((1, model_width)), jnp.zeros((1, 1), jnp.int32)
        proposal = Proposal(zero[0], embedding, embedding, zero, jnp.zeros((1, 1)), jnp.ones(1, bool))
        recent = jnp.zeros((1, LONGEST_MATCH), jnp.int32)
        return self.init(key, proposal, recent, prompt_lookup(zero[0], recent, 0, 1), embedding)["drafter"]


def best_tokens(logits: Float[Array, "rows vocab"], execution: Execution) -> Int[Array, "rows candidates"]:
    return execution.ops.top_k(logits, min(CANDIDATES, logits.shape[1]))
