"""Sampling, and tree verification: following the draft for as long as it holds the tokens that the model chooses.

There is one acceptance rule: the token at position t is `argmax(processed logits + gumbel(seed, t))`. The noise depends
on nothing but the seed, the position and the token, so every layout chooses the tokens that plain decoding chooses.
Drafts are ranked with the same noise, and accepted on equality.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tidar_jax.decoding.methods import Layout
from tidar_jax.decoding.state import DecodeConfig, Draft, History, Logprobs, Sampling, Status
from tidar_jax.ops.attention import RECENT
from tidar_jax.ops.device import Execution

Logits = Float[Array, " vocab"]
Seen = Bool[Array, " vocab"]

_SHORTLIST = 256  # of the best tokens, among which top-k and top-p usually cut


class InUse(NamedTuple):
    """Whether any request of the batch needs each of sampling's costly steps. Those that none needs are skipped."""

    noise: Bool[Array, ""]
    top_k: Bool[Array, ""]
    top_p: Bool[Array, ""]
    logprobs: Bool[Array, ""]

    @classmethod
    def of(cls, sampling: Sampling, running: ArrayLike = True) -> Self:
        samples = running & (sampling.temperature > 0)
        needs = (
            samples,
            samples & (sampling.top_k > 0),
            samples & (sampling.top_p < 1),
            running & (sampling.logprobs > 0),
        )
        return cls(*map(jnp.any, needs))


class Sampler(NamedTuple):
    """One request's way of choosing tokens."""

    settings: Sampling
    seed: UInt32[Array, "2"]
    in_use: InUse
    execution: Execution = Execution()

    def choose(self, logits: Logits, seen: Seen, position: ArrayLike) -> Int[Array, ""]:
        return self.sample(logits, seen, position, with_logprob=False)[0]

    def sample(self, logits: Logits, seen: Seen, position: ArrayLike, with_logprob: bool) -> tuple[Array, Array]:
        """A token, and its log-probability under the distribution that it was drawn from, if that is asked for."""

        def greedy() -> tuple[Array, Array]:
            return self.execution.ops.top_k(self.penalize(logits, seen), 1)[0], jnp.float32(0)

        def draw(restricted: Array, tokens: Array, unsampled: Array) -> tuple[Array, Array]:
            is_sampled, noisy = self.settings.temperature > 0, restricted + self.gumbel(position, tokens)
            place = self.execution.ops.top_k(jnp.where(is_sampled, noisy, unsampled), 1)[0]
            logprob = restricted[place] - jnp.log(jnp.exp(restricted).sum()) if with_logprob else jnp.float32(0)
            return tokens[place], jnp.where(is_sampled, logprob, 0)

        def from_all() -> tuple[Array, Array]:
            penalized = self.penalize(logits, seen)
            return draw(self.restrict(penalized), jnp.arange(len(logits)), penalized)

        def from_shortlist() -> tuple[tuple[Array, Array], Bool[Array, ""]]:
            """Also whether that is all there was to choose from, which depends on no other request."""
            penalized, (temperature, top_k, top_p, *_) = self.penalize(logits, seen), self.settings
            best = penalized[tokens := self.execution.ops.top_k(penalized, _SHORTLIST)]
            total = jnp.exp((penalized - best[0]) / temperature).sum()
            restricted = self.restrict(best, jnp.where(top_k > 0, 0, total))
            cuts = jnp.where(top_k > 0, best[jnp.int32(top_k - 1).clip(0, _SHORTLIST - 1)] > best[-1], top_p < 1)
            return draw(restricted, tokens, best), (temperature == 0) | (cuts & (restricted[-1] == -jnp.inf))

        def sampled() -> tuple[Array, Array]:
            if self.execution.on_accelerator or len(logits) < 8 * _SHORTLIST:
                return from_all()
            nothing = (jnp.int32(0), jnp.float32(0)), jnp.array(False)
            tried = jax.lax.cond(self.in_use.top_k | self.in_use.top_p, from_shortlist, lambda: nothing)
            # A loop and not a branch, so that a batch skips it unless some request needs it.
            return jax.lax.while_loop(lambda so_far: ~so_far[1], lambda _: (from_all(), jnp.array(True)), tried)[0]

        return jax.lax.cond(self.in_use.noise, sampled, greedy)

    def logprobs(
        self, logits: Float[Array, " spare+vocab"], vocab: int, token: Array, sampled: Array, top: int
    ) -> Logprobs:
        """Over all of the model's outputs, as in training, though only the first `vocab` are tokens."""

        def computed() -> Logprobs:
            best = self.execution.ops.top_k(logits[:vocab], top) if top else jnp.zeros(0, jnp.int32)
            return Logprobs.of(logits, token, best, sampled)

        return jax.lax.cond(self.in_use.logprobs, computed, lambda: Logprobs.zeros((), top))

    def penalize(self, logits: Float[Array, "*rows vocab"], seen: Seen) -> Float[Array, "*rows vocab"]:
        penalty = self.settings.repetition_penalty
        return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

    def restrict(self, logits: Logits, total: ArrayLike = 0) -> Logits:
        """Temperature, top-k, top-p and min-p, in transformers' order.

        `total` is the mass that top-p takes its share of, beside the best token's one, if `logits` lack some of it.
        """
        temperature, top_k, top_p, min_p, *_ = self.settings

        def by_count(logits: Logits) -> Logits:
            return self._keep_best(logits, jnp.ones_like(logits), jnp.where(top_k > 0, top_k, jnp.inf))

        def by_mass(logits: Logits) -> Logits:
            weights = jnp.exp(logits)
            return self._keep_best(
                logits, weights, jnp.where(top_p < 1, top_p * jnp.maximum(weights.sum(), total), jnp.inf)
            )

        logits = (logits - logits.max()) / temperature
        for is_used, keep in (self.in_use.top_k, by_count), (self.in_use.top_p, by_mass):
            logits = jax.lax.cond(is_used, keep, lambda logits: logits, logits)
        return jnp.where(logits >= jnp.log(min_p), logits, -jnp.inf)

    def perturb(self, logits: Float[Array, " *tokens"], tokens: Int[Array, " *tokens"], position: ArrayLike) -> Array:
        """A drafter's logits for `tokens`, with the noise that will judge them."""

        def noisy() -> Array:
            return logits + self.settings.temperature * self.gumbel(position, tokens)

        return noisy() if self.execution.on_accelerator else jax.lax.cond(self.in_use.noise, noisy, lambda: logits)

    def gumbel(self, position: ArrayLike, tokens: Int[Array, " *tokens"]) -> Float[Array, " *tokens"]:
        """Noise addressed by token, so that a few candidates get theirs without drawing it for the vocabulary."""
        key = jax.random.fold_in(jax.random.wrap_key_data(self.seed, impl="threefry2x32"), position)
        bits = jax.random.key_data(jax.vmap(lambda token: jax.random.fold_in(key, token))(tokens.ravel()))[:, 0]
        uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
        return -jnp.log(-jnp.log(uniform)).reshape(tokens.shape)

    def _keep_best(self, logits: Logits, weights: Float[Array, " vocab"], needed: Array) -> Logits:
        """Keep the fewest best logits, none of them positive, whose weights add up to `needed`.

        The cut is found a digit at a time, without a sort: non-negative floats order as their bits do.
        """
        unrolls = self.execution.on_accelerator
        distance, bits = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.uint32), 4 if unrolls else 1

        def settle_digit(index: Array, cut: Array) -> Array:
            unit = jnp.uint32(1) << jnp.uint32(32 - bits * (index + 1))
            within = [jnp.where(distance < cut + digit * unit, weights, 0) for digit in range(1, 2**bits)]
            # One reduction, so that the logits are read once for all the digit's values.
            add = functools.partial(jax.tree.map, jnp.add)
            masses = jax.lax.reduce(within, [np.float32(0)] * len(within), add, [0])
            return cut + unit * sum(jnp.uint32(mass < needed) for mass in masses)

        cut = jax.lax.fori_loop(0, 32 // bits, settle_digit, jnp.uint32(0), unroll=unrolls)
        return jnp.where(distance <= cut, logits, -jnp.inf)


class Verified(NamedTuple):
    """The first `count` nodes of `path` are committed. `history` ends with the next anchor.

    `logprobs` are those of the token after each node of the path.
    """

    history: History
    path: Int[Array, "*batch nodes"]
    count: Int[Array, " *batch"]  # type: ignore[assignment]
    logprobs: Logprobs | None


# From a node, its depth and the tokens seen up to it: the model's next token, the request's status, and logprobs.
_Choose = Callable[[Array, Array, Seen], tuple[Int[Array, ""], Int[Array, ""], Logprobs | None]]
# From a node and the model's next token: the child that holds it, or 0 for none.
_Follow = Callable[[Array, Array], Int[Array, ""]]


def verify(
    decoder: DecodeConfig,
    in_use: InUse,
    history: History,
    length: Int[Array, ""],
    draft: Draft,
    layout: Layout,
    logits: Float[Array, "rows vocab"],
) -> Verified:
    """For one request. Each node is treated as plain decoding would treat it: with its own penalties, EOS and cap."""
    nodes = min(len(draft.tokens), len(layout.slots))
    draft = draft._replace(tokens=draft.tokens[:nodes], parents=draft.parents[:nodes])
    sampler = Sampler(history.sampling, history.seed, in_use, decoder.model.execution)
    vocab, top = decoder.vocab_size, decoder.top_logprobs
    computed = layout.holds_node(nodes)[:nodes] & (jnp.arange(nodes) > 0)
    # In prefill the anchor is the prompt's last token, and nothing is committed after it.
    acceptable = computed & ~draft.anchor_only & (length >= history.prompt_length)

    def choose(node: Array, depth: Array, seen: Seen) -> tuple[Array, Array, Logprobs | None]:
        end = length + depth + 1  # with this node committed
        scores = decoder.method.scores(logits, layout, node, history.sampling.beta)[:vocab]
        is_eos = jnp.isin(draft.tokens[node], jnp.array(decoder.eos_ids, jnp.int32)) & (end > history.prompt_length)
        status = jnp.where(jnp.isfinite(scores.sum()), Status.RUNNING.value, Status.NOT_FINITE.value)
        status = jnp.where(is_eos, Status.SAW_EOS.value, jnp.where(end >= history.limit, Status.AT_LIMIT.value, status))
        token, sampled = sampler.sample(scores, seen, end, with_logprob=top is not None)
        logprobs = None if top is None else sampler.logprobs(logits[node], vocab, token, sampled, top)
        return token, jnp.int32(status), logprobs

    def follow(node: Array, chosen: Array) -> Array:
        return (acceptable & (draft.parents == node) & (draft.tokens == chosen)).argmax()

    if sampler.execution.on_accelerator:
        return _all_at_once(choose, follow, history, length, draft)
    logprobs = None if top is None else Logprobs.zeros((nodes,), top)
    return _one_by_one(
        choose, follow, Verified(history, jnp.zeros_like(draft.tokens), jnp.int32(0), logprobs), length, draft
    )


def _one_by_one(choose: _Choose, follow: _Follow, start: Verified, length: Array, draft: Draft) -> Verified:
    """Samples only on the path, which is the least arithmetic."""

    def visit(carry: tuple[Verified, Array, Bool[Array, ""]]) -> tuple[Verified, Array, Array]:
        (history, path, count, logprobs), node, _ = carry
        seen = history.seen.at[draft.tokens[node]].set(True)
        chosen, status, its_logprobs = choose(node, count, seen)
        text, child = history.tokens.at[length + count + 1].set(chosen, mode="drop"), follow(node, chosen)
        path, logprobs = jax.tree.map(lambda whole, x: whole.at[count].set(x), (path, logprobs), (node, its_logprobs))
        so_far = Verified(history._replace(tokens=text, seen=seen, status=status), path, count + 1, logprobs)
        return so_far, child, (child > 0) & (status == Status.RUNNING)

    is_running = start.history.status == Status.RUNNING
    return jax.lax.while_loop(lambda carry: carry[2], visit, (start, jnp.int32(0), is_running))[0]


def _all_at_once(choose: _Choose, follow: _Follow, history: History, length: Array, draft: Draft) -> Verified:
    """Samples at every node, which takes the same few launches however many are accepted."""
    index, lineage = jnp.arange(len(draft.tokens)), draft.lineage()
    depths, vocab = lineage.sum(-1, dtype=jnp.int32) - 1, len(history.seen)
    seen = jnp.tile(history.seen | (jnp.arange(vocab) == draft.tokens[0]), (len(index), 1))
    if len(index) > 1:
        seen = seen.at[index[:, None], jnp.where(lineage, draft.tokens, vocab)].set(True, mode="drop")
    chosen, statuses, logprobs = jax.vmap(choose)(index, depths, seen)

    children = jnp.where(statuses == Status.RUNNING, jax.vmap(follow)(index, chosen), 0)
    is_reached = jnp.where(index == 0, history.status == Status.RUNNING, children[draft.parents] == index)
    accepted = (is_reached | ~lineage).all(-1) & (depths < RECENT)  # a deeper node may not have seen all its path
    path, count = (accepted & (depths == index[:, None])).argmax(-1), accepted.sum(dtype=jnp.int32)

    last, depth = path[count - 1], jnp.arange(len(history.tokens)) - length - 1
    history = history._replace(
        tokens=jnp.where((depth >= 0) & (depth < count), chosen[path[depth]], history.tokens),
        seen=jnp.where(count > 0, seen[last], history.seen),
        status=jnp.where(count > 0, statuses[last], history.status),
    )
    return Verified(history, path, count, jax.tree.map(lambda x: x[path], logprobs))
