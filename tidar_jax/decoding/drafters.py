"""Drafters. After each pass, one proposes the tree that the next pass verifies. None can change the output."""

import abc
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.decoding.state import Draft
from tidar_jax.decoding.verification import Sampler
from tidar_jax.model.draft_head import (
    MATCHES,
    NO_TOKEN,
    RULED_OUT,
    Prepared,
    Proposal,
    best_tokens,
    prompt_lookup,
    tokens_before,
)
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Params
from tidar_jax.ops.device import Execution

_DEEPEST = 24  # past a block's end, the draft head goes on with prompt lookup
_UNROLLED_DEPTH = 8  # on an accelerator, where each level costs its launches in every pass


class Block(NamedTuple):
    """A pass's outputs, with the row of each mask on the last accepted node, and whether that mask was computed."""

    hidden: Float[Array, "rows width"]
    logits: Float[Array, "rows vocab"]
    rows: Int[Array, " slots"]
    present: Bool[Array, " slots"]


class DraftContext(NamedTuple):
    """What a drafter knows of one request.

    Attributes:
        tokens: The prompt and the output. `tokens[length]` is the anchor, and what follows it is stale.
        seen: Which tokens those hold.
        nodes: The most nodes that the draft may have, the anchor included.
        last_row: The pass's row whose logits chose the anchor.
        sampler: A sampled draft holds far more often if its logits go through `sampler.perturb`.
        memory: What `Drafter.remember` last returned.
    """

    model: Transformer
    params: Params
    tokens: Int[Array, " capacity"]
    length: Int[Array, ""]
    seen: Bool[Array, " vocab"]
    nodes: int
    last_row: Int[Array, ""]
    block: Block
    sampler: Sampler
    memory: Any


class Drafter(abc.ABC):
    """Subclass it with `propose`. It is compiled into the step, so it must be hashable."""

    reads_masks: ClassVar[bool] = False  # if not, `adaptive` gives all its rows to the draft
    tokens_per_doubling: ClassVar[float] = 0.5  # what twice the rows add to a pass, for choosing a budget

    @abc.abstractmethod
    def propose(self, context: DraftContext) -> Draft:
        """The next draft for one request, likeliest nodes first. It runs under `jax.jit` and `jax.vmap`."""

    def empty_memory(self, vocab: int) -> Any:
        """NumPy arrays that last from pass to pass, and that all the requests of a batch share."""
        return None

    def remember(
        self, memory: Any, tokens: Int[Array, " rows"], logits: Float[Array, "rows vocab"], execution: Execution
    ) -> Any:
        """The memory after a drafting pass. `tokens` are its rows', or NO_TOKEN for a mask or an idle slot."""
        return memory


class _Levels(NamedTuple):
    """The beam at each depth. `parents` index the flattened levels, and level 0 holds the anchor."""

    tokens: Int[Array, "*depth beam"]
    parents: Int[Array, "*depth beam"]
    probs: Float[Array, "*depth beam"]


class BeamDrafter(Drafter):
    """A beam grows from the anchor, a place at a time, and the likeliest nodes that it met become the draft."""

    is_chain: bool = False

    def deepest(self, context: DraftContext) -> int:
        return _UNROLLED_DEPTH if context.model.execution.on_accelerator else _DEEPEST

    def prepare(self, context: DraftContext, slots: Int[Array, " slots"]) -> Any:
        """What is known of the places `slots` after the anchor, whatever is drafted before them."""
        return None

    @abc.abstractmethod
    def candidates(
        self, context: DraftContext, slot: Array, prepared: Any, recent: Int[Array, "beam longest_match"]
    ) -> tuple[Int[Array, "beam candidates"], Float[Array, "beam candidates"]]:
        """The tokens that may follow each node of the beam, `slot` places after the anchor, and their probabilities."""

    def propose(self, context: DraftContext) -> Draft:
        nodes, unrolls = context.nodes, context.model.execution.on_accelerator
        beam, depth, worthwhile = 1, nodes, 0.0
        if not self.is_chain:
            beam, depth = min(max(4, nodes // 8), nodes), min(nodes, self.deepest(context))
            worthwhile = 0.8 / nodes  # a node less likely than this would get no row

        likeliest = _top_k_by_rank if unrolls else jax.lax.top_k

        def grow(slot: Array, prepared: Any, so_far: Array, recent: Array) -> tuple[_Levels, Array]:
            """The next level, from the last one's probabilities and `recent` tokens."""
            tokens, probs = self.candidates(context, slot, prepared, recent)
            probs = jnp.nan_to_num(probs).clip(0, 1)  # a broken head may slow decoding, but not tangle the beam
            # A chain takes the best candidate even where its cumulative probability has underflowed.
            best, place = likeliest((probs if beam == 1 else so_far[:, None] * probs).ravel(), beam)
            token, source = tokens.ravel()[place], jax.lax.div(place, probs.shape[1])
            level = _Levels(token, (slot - 1) * beam + source, so_far * best if beam == 1 else best)
            return level, jnp.hstack([token[:, None], recent[source, :-1]])

        def one_more(carry: tuple[Array, _Levels, Array]) -> tuple[Array, _Levels, Array]:
            slot, levels, recent = carry
            level, recent = grow(slot, self.prepare(context, slot[None]), levels.probs[slot - 1], recent)
            return slot + 1, jax.tree.map(lambda whole, new: whole.at[slot].set(new), levels, level), recent

        def promising(carry: tuple[Array, _Levels, Array]) -> Array:
            slot, levels, _ = carry
            return (slot < depth) & (levels.probs[slot - 1, 0] >= worthwhile)

        # Enough levels to fill the draft. Nodes never grown are children of the anchor that nothing will reach.
        blank = jnp.zeros((max(depth, -(-nodes // beam)), beam), jnp.int32)
        levels = _Levels(blank.at[0].set(context.tokens[context.length]), blank, jnp.zeros(blank.shape).at[0, 0].set(1))
        recent = tokens_before(context.tokens, jnp.full(beam, context.length + 1))
        if unrolls:  # a fixed depth needs no loop, and its masks share their launches
            proposals, traced_once = self.prepare(context, jnp.arange(1, depth)), jax.jit(grow)
            grown = [jax.tree.map(itemgetter(0), levels)]
            for slot in range(1, depth):
                proposal = jax.tree.map(itemgetter(slice(slot - 1, slot)), proposals)
                level, recent = traced_once(slot, proposal, grown[-1].probs, recent)
                grown.append(level)
            levels = jax.tree.map(lambda whole, *rows: jnp.vstack([*rows, whole[depth:]]), levels, *grown)
        else:
            levels = jax.lax.while_loop(promising, one_more, (jnp.int32(1), levels, recent))[1]

        # No child is likelier than its parent and ties go to the lower index, so parents come first.
        probs, kept = jax.lax.top_k(levels.probs.ravel(), nodes)
        parents = (levels.parents.ravel()[kept, None] == kept).argmax(-1)
        return Draft(levels.tokens.ravel()[kept], parents, probs, jnp.array(False))


def _top_k_by_rank(values: Float[Array, " values"], k: int) -> tuple[Float[Array, " k"], Int[Array, " k"]]:
    """`jax.lax.top_k`, by comparing all pairs. For a few hundred values, a GPU does that sooner than it sorts."""
    index = jnp.arange(len(values))
    ranks = jnp.where(index < index[:, None], values >= values[:, None], values > values[:, None]).sum(-1)
    places = jnp.where(ranks == jnp.arange(k)[:, None], index, 0).sum(-1)
    return values[places], places


@dataclass(frozen=True)
class MaskDrafter(BeamDrafter):
    """TiDAR's, which takes each place's candidates from its mask.

    Attributes:
        uses_head: The draft head rescores each mask's candidates, and adds those of prompt lookup.
        is_chain: A beam of one, which is the paper's draft.
        uses_lookup: If not, the head sees no matches.
    """

    uses_head: bool = True
    is_chain: bool = False
    uses_lookup: bool = True
    reads_masks: ClassVar[bool] = True

    def deepest(self, context: DraftContext) -> int:
        return super().deepest(context) if self.uses_head else len(context.block.rows)

    def prepare(self, context: DraftContext, slots: Int[Array, " slots"]) -> Proposal | Prepared:
        """The best tokens of the masks that lie `slots` places after the anchor."""
        model, block, sampler = context.model, context.block, context.sampler
        # A slot past the block's end, or of a pass with no masks, is clamped to the absent one that is added here.
        rows, present = (jnp.append(x, jnp.zeros(1, x.dtype))[slots] for x in (block.rows, block.present))
        logits = sampler.penalize(block.logits[rows], context.seen)
        if not self.uses_head:
            logits = jax.vmap(sampler.perturb, (0, None, 0))(
                logits, jnp.arange(logits.shape[1]), context.length + slots
            )
        tokens = best_tokens(logits, model.execution)
        verified = block.hidden[jnp.full(len(slots), context.last_row)]
        proposal = Proposal(
            slots, verified, block.hidden[rows], tokens, jnp.take_along_axis(logits, tokens, -1), present
        )
        if not self.uses_head or (head := model.draft_head()) is None:
            return proposal
        return head.prepared(context.params["drafter"]["head"], proposal, model.output_weights(context.params))

    def candidates(self, context: DraftContext, slot: Array, prepared: Any, recent: Array) -> tuple[Array, Array]:
        model, params = context.model, context.params
        if not self.uses_head or (head := model.draft_head()) is None:
            probs = prepared.present[:, None] * jax.nn.softmax(prepared.logits)
            return prepared.tokens.repeat(len(recent), 0), probs.repeat(len(recent), 0)
        matches = prompt_lookup(context.tokens, recent, 0, context.length + 1 if self.uses_lookup else 0)
        choices = head.score(params["drafter"]["head"], prepared, recent, matches, model.output_weights(params))
        tokens, scores = head.shortlist(*choices)
        return tokens, _chances(context, slot, tokens, scores)


class HeadDrafter(MaskDrafter):
    """The draft head with prompt lookup, in passes that have no masks: for telling what the masks add."""

    reads_masks: ClassVar[bool] = False


class Successors(NamedTuple):
    """For each token, the model's best next tokens when it last met that one, and log-probabilities among those."""

    tokens: Int[Array, "vocab matches"]
    logprobs: Float[Array, "vocab matches"]


@dataclass(frozen=True)
class LookupDrafter(BeamDrafter):
    """Needs no training. It joins prompt lookup with token recycling, which keeps `Successors`."""

    tokens_per_doubling: ClassVar[float] = 0.25

    def empty_memory(self, vocab: int) -> Successors:
        return Successors(*(np.full((vocab, MATCHES), *fill) for fill in ((NO_TOKEN, "int32"), (0, "float32"))))  # type: ignore[arg-type]

    def remember(self, memory: Successors, tokens: Array, logits: Array, execution: Execution) -> Successors:
        best = execution.ops.top_k(logits, MATCHES)
        new = Successors(best, jax.nn.log_softmax(jnp.take_along_axis(logits, best, -1)))
        is_first = (tokens[:, None] == tokens).argmax(-1) == jnp.arange(len(tokens))  # and so the likeliest
        places = jnp.where(is_first & (tokens != NO_TOKEN), tokens, len(memory.tokens))
        return jax.tree.map(lambda table, x: table.at[places].set(x, mode="drop"), memory, new)

    def candidates(self, context: DraftContext, slot: Array, prepared: None, recent: Array) -> tuple[Array, Array]:
        """The weights of each piece of evidence were fitted to SmolLM2-360M's answers to training prompts."""
        matches = prompt_lookup(context.tokens, recent, 0, context.length + 1)
        successors, logprobs = (table[recent[:, 0]] for table in context.memory)
        is_found, is_best = matches.matched > 0, jnp.arange(MATCHES) == 0
        copied = jnp.log(matches.matched) + 0.8 * jnp.log(matches.times) + is_best - 1
        recycled = 0.2 * logprobs - 0.5
        same = (matches.tokens[..., None] == successors[:, None]) & is_found[..., None]
        scores = [
            jnp.where(is_found, copied + jnp.where(same, recycled[:, None], 0).sum(-1), RULED_OUT),
            jnp.where((successors != NO_TOKEN) & ~same.any(1), recycled, RULED_OUT),
            jnp.zeros((len(recent), 1)),
        ]
        tokens = jnp.hstack([matches.tokens, successors])
        return tokens, _chances(context, slot, tokens, jnp.hstack(scores))


def _chances(
    context: DraftContext, slot: Array, tokens: Int[Array, "beam choices"], scores: Float[Array, "beam choices+1"]
) -> Float[Array, "beam choices"]:
    """The last score is for "none of these"."""
    named = context.sampler.perturb(scores[:, :-1], tokens, context.length + slot)
    return jax.nn.softmax(jnp.hstack([named, scores[:, -1:]]))[:, :-1]


def well_formed(draft: Draft, context: DraftContext) -> Draft:
    """Whatever a drafter returned, as a tree of `context.nodes` known tokens that starts with the anchor."""

    def fitted(x: Array, dtype: str) -> Array:
        return jnp.pad(jnp.asarray(x, dtype)[: context.nodes], (0, max(context.nodes - len(x), 0)))

    index, probs = jnp.arange(context.nodes), jnp.nan_to_num(fitted(draft.probs, "float32")).clip(0, 1)
    tokens = fitted(draft.tokens, "int32").clip(0, len(context.seen) - 1)
    return Draft(
        jnp.where(index == 0, context.tokens[context.length], tokens),
        jnp.minimum(fitted(draft.parents, "int32"), index - 1).clip(0),
        jnp.where(index == 0, 1, probs),
        jnp.asarray(draft.anchor_only, bool),
    )
