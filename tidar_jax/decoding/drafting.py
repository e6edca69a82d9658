"""The next draft, from the block that hangs where the walk stopped.

A beam grows from the anchor, one position at a time, and the likeliest nodes it met become the draft.
With a beam of one, that is the paper's chain.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.decoding.decoder import Decoder
from tidar_jax.decoding.sampling import Sampling, choose_token, penalize, perturb
from tidar_jax.decoding.state import Draft, History
from tidar_jax.model.draft_head import Proposal, best_tokens, find_copies, tokens_before
from tidar_jax.model.layers import Params

_DEEPEST = 24  # past a block's end, the draft head goes on copying from the context


class Block(NamedTuple):
    """A pass's outputs, with the row of each slot of one block, and whether that slot was computed at all."""

    hidden: Float[Array, "rows width"]
    logits: Float[Array, "rows vocab"]
    rows: Int[Array, " slots"]
    present: Bool[Array, " slots"]


class _Levels(NamedTuple):
    """The beam at each depth. `parents` index the flattened levels, and level 0 holds the anchor."""

    tokens: Int[Array, "depth beam"]
    parents: Int[Array, "depth beam"]
    reach: Float[Array, "depth beam"]


def next_draft(
    params: Params, decoder: Decoder, sampling: Sampling, history: History, length: Int[Array, ""], block: Block
) -> Draft:
    """For one request, whose anchor is `history.tokens[length]`."""
    anchor, nodes = history.tokens[length], decoder.nodes
    if decoder.method == "adaptive":
        beam = min(max(4, nodes // 8), nodes)
        depth = min(nodes, decoder.block_size if decoder.plain_drafts else _DEEPEST)
        worthwhile = 0.8 / nodes  # a node less likely than this would get no row
    else:
        beam, depth, worthwhile = 1, nodes, 0.0

    def grow(carry: tuple[Array, _Levels, Array]) -> tuple[Array, _Levels, Array]:
        slot, levels, recent = carry
        tokens, chances = _candidates(params, decoder, sampling, history, length, block, slot, recent)
        # A chain takes the best candidate even where its reach has underflowed.
        ranked = chances if beam == 1 else levels.reach[slot - 1, :, None] * chances
        source, choice = jnp.divmod(jax.lax.top_k(ranked.ravel(), beam)[1], chances.shape[1])
        token, reach = tokens[source, choice], levels.reach[slot - 1, source] * chances[source, choice]
        level = _Levels(token, (slot - 1) * beam + source, reach)
        levels = jax.tree.map(lambda whole, new: whole.at[slot].set(new), levels, level)
        return slot + 1, levels, jnp.hstack([token[:, None], recent[source, :-1]])

    def promising(carry: tuple[Array, _Levels, Array]) -> Array:
        slot, levels, _ = carry
        return (slot < depth) & (levels.reach[slot - 1, 0] >= worthwhile)

    # Enough levels to fill the draft. Nodes never grown are children of the anchor that nothing will reach.
    blank = jnp.zeros((max(depth, -(-nodes // beam)), beam), jnp.int32)
    levels = _Levels(blank.at[0].set(anchor), blank, jnp.zeros(blank.shape).at[0, 0].set(1))
    recent = tokens_before(history.tokens, jnp.full(beam, length + 1))
    levels = jax.lax.while_loop(promising, grow, (jnp.int32(1), levels, recent))[1]

    # No child is likelier than its parent and ties go to the lower index, so parents come first.
    reach, kept = jax.lax.top_k(levels.reach.ravel(), nodes)
    parents = (levels.parents.ravel()[kept, None] == kept).argmax(-1)
    missed = jnp.array(False)
    if decoder.method == "unanchored":
        first_mask, ops = block.logits[block.rows[0]], decoder.model.execution.ops
        missed = choose_token(first_mask, history.seen, sampling, history.seed, length, ops) != anchor
    return Draft(levels.tokens.ravel()[kept], parents, reach, missed)


def _candidates(
    params: Params,
    decoder: Decoder,
    sampling: Sampling,
    history: History,
    length: Array,
    block: Block,
    slot: Array,
    recent: Int[Array, "beam longest_match"],
) -> tuple[Int[Array, "beam candidates"], Float[Array, "beam candidates"]]:
    """The tokens that may follow each node of the beam, `slot` places after the anchor, and their chances."""
    row, present = block.rows[slot], (slot < decoder.block_size) & block.present[slot]
    logits = penalize(block.logits[row], history.seen, sampling)[None]
    head, execution = decoder.model.draft_head(), decoder.model.execution
    if head is None or decoder.plain_drafts:
        logits = perturb(logits, jnp.arange(logits.shape[1]), sampling, history.seed, length + slot)
        tokens = best_tokens(logits, execution)
        chances = present * jax.nn.softmax(logits[0, tokens])
        tokens, chances = tokens.repeat(len(recent), 0), chances.repeat(len(recent), 0)
    else:
        embedding, tokens = decoder.model.output_weights(params), best_tokens(logits, execution)
        proposal = Proposal(block.hidden[row][None], tokens, logits[0, tokens], present[None])
        copies = find_copies(history.tokens, recent, 0, length + 1)
        tokens, scores = head.score(params["drafter"]["head"], proposal, recent, copies, embedding)
        named = perturb(scores[:, :-1], tokens, sampling, history.seed, length + slot)
        chances = jax.nn.softmax(jnp.hstack([named, scores[:, -1:]]))[:, :-1]
    return tokens, jnp.nan_to_num(chances).clip(0, 1)  # a broken drafter may slow decoding, but not tangle the tree
