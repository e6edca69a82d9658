"""The draft head: a small network that tells each mask what was drafted before it.

A block is computed before the anchor is known, and its masks do not know each other's choices. The head
rescores a mask's best candidates given the tokens now in front of it, and adds one candidate of its own:
the token that followed the same words earlier in the context.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tidar_jax.model.execution import Execution
from tidar_jax.model.layers import Params, declare, normalize

CANDIDATES = 64
LONGEST_MATCH = 12
NO_TOKEN = -1
RULED_OUT = -1e9


class Proposal(NamedTuple):
    """What one mask row suggests. Where no mask was computed, `present` is false and the rest is ignored."""

    hidden: Float[Array, "*rows width"]
    tokens: Int[Array, "*rows candidates"]
    logits: Float[Array, "*rows candidates"]
    present: Bool[Array, " *rows"]


class Copy(NamedTuple):
    """The token that followed the longest earlier occurrence of the latest tokens, and that length."""

    token: Int[Array, " *rows"]
    matched: Int[Array, " *rows"]


def tokens_before(text: Int[Array, " tokens"], ends: Int[Array, " *rows"], start: Array | int = 0) -> Array:
    """The LONGEST_MATCH tokens before each of `ends`, newest first, and NO_TOKEN before `start`."""
    places = ends[..., None] - 1 - jnp.arange(LONGEST_MATCH)
    return jnp.where(places >= jnp.asarray(start)[..., None], text[places], NO_TOKEN)


def find_copy(
    text: Int[Array, " tokens"], recent: Int[Array, "rows longest_match"], start: ArrayLike, stop: ArrayLike
) -> Copy:
    """Look for each row's `recent` tokens, and a token after them, in `text[start:stop]`. The latest wins ties."""
    places, padded = jnp.arange(len(text)), jnp.pad(text, (LONGEST_MATCH, 0))
    matching, matched = places < jnp.asarray(stop)[..., None], jnp.zeros((len(recent), len(text)), jnp.int32)
    for back in range(LONGEST_MATCH):
        matching &= padded[LONGEST_MATCH - 1 - back :][: len(text)] == recent[:, back, None]
        matched += matching
    matched = jnp.minimum(matched, places - jnp.asarray(start)[..., None]).clip(0)
    longest, place = jnp.divmod((matched * len(text) + places).max(-1), len(text))
    return Copy(jnp.where(longest > 0, text[place], 0), longest)


class DraftHead(nn.Module):
    width: int
    execution: Execution

    @nn.compact
    def __call__(
        self,
        proposal: Proposal,
        recent: Int[Array, "rows longest_match"],
        copy: Copy,
        embedding: Float[Array, "vocab model_width"],
    ) -> tuple[Int[Array, "rows candidates+1"], Float[Array, "rows candidates+2"]]:
        """Candidate tokens, the copied one last, and their logits, followed by one for "none of these".

        `proposal` has one entry for each row, or a single entry that all rows share.
        """
        rows, model_width = len(recent), embedding.shape[1]
        present = proposal.present[:, None]

        def dense(name: str, x: Array, outputs: int, gain: float = 1.0) -> Array:
            init = nn.initializers.normal(gain * x.shape[-1] ** -0.5)
            return self.execution.matmul(x, declare(self, "params", name, init, outputs, x.shape[-1]))

        logits = proposal.logits - proposal.logits.max(-1, keepdims=True)
        floor = jnp.where(present, logits.min(-1, keepdims=True), 0)
        is_copy = present & (proposal.tokens == copy.token[:, None]) & (copy.matched[:, None] > 0)
        copy_logit = jnp.where(is_copy, logits, floor).max(-1, keepdims=True)

        named = embedding[jnp.stack([recent[:, 0], recent[:, 1], copy.token], axis=1)].astype(jnp.float32)
        facts = [jax.nn.one_hot(copy.matched, LONGEST_MATCH + 1), present, copy_logit / 4, floor / 4]
        x = dense("tokens", normalize(named).reshape(rows, -1), self.width, 0.5)
        x += dense("hidden", jnp.where(present, normalize(proposal.hidden), 0), self.width, 0.5)
        x += dense("facts", jnp.hstack([jnp.broadcast_to(f, (rows, f.shape[1])) for f in facts]), self.width, 2)
        gate, up = jnp.split(dense("gate_up", normalize(x), 2 * self.width), 2, axis=-1)
        x = normalize(x + dense("down", nn.silu(gate) * up, self.width))

        direction = dense("direction", x, model_width, 0) * model_width**-0.5
        sharpness, copy_bonus, none_logit = jnp.split(dense("scalars", x, 3, 0), 3, axis=-1)
        sharpness = 1 + sharpness / 4
        candidates = normalize(embedding[proposal.tokens])
        affinity = jnp.einsum("pcw,prw->prc", candidates, direction.reshape(len(candidates), -1, model_width))
        own = sharpness * logits + affinity.reshape(rows, -1)
        copied = sharpness * copy_logit + (normalize(named[:, 2]) * direction).sum(-1, keepdims=True)
        scores = [
            jnp.where(present & ~is_copy, own, RULED_OUT),
            jnp.where(copy.matched[:, None] > 0, copied + 2 * copy_bonus, RULED_OUT),
            floor + 2 * none_logit,
        ]
        tokens = jnp.broadcast_to(proposal.tokens, own.shape)
        return jnp.hstack([tokens, copy.token[:, None]]), jnp.hstack(scores)

    @nn.nowrap
    def score(self, weights: Params, proposal: Proposal, recent: Array, copy: Copy, embedding: Array) -> Any:
        return self.apply({"params": weights}, proposal, recent, copy, embedding)

    @nn.nowrap
    def random_params(self, key: Array, model_width: int) -> Params:
        embedding, zero = jnp.zeros((1, model_width)), jnp.zeros((1, 1), jnp.int32)
        proposal = Proposal(embedding, zero, jnp.zeros((1, 1)), jnp.ones(1, bool))
        recent = jnp.zeros((1, LONGEST_MATCH), jnp.int32)
        return self.init(key, proposal, recent, Copy(zero[0], zero[0]), embedding)["params"]


def best_tokens(logits: Float[Array, "rows vocab"]) -> Int[Array, "rows candidates"]:
    best = jax.lax.top_k(jax.lax.stop_gradient(logits), min(CANDIDATES, logits.shape[-1]))
    # If a caller's slice merged with top_k's own, XLA would fall back to sorting the vocabulary.
    return jax.lax.optimization_barrier(best)[1]
