"""Verification: walk down the draft from the anchor for as long as it holds the token the model chooses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.decoding.decoder import Decoder
from tidar_jax.decoding.layout import Layout
from tidar_jax.decoding.sampling import Sampling, choose_token
from tidar_jax.decoding.state import Draft, History, Status
from tidar_jax.model.transformer import CLEAN


class Walk(NamedTuple):
    """The first `count` nodes of `path` are committed. `history` ends with the next anchor."""

    history: History
    path: Int[Array, "*batch nodes"]
    count: Int[Array, " *batch"]  # type: ignore[assignment]


def walk(
    decoder: Decoder,
    sampling: Sampling,
    history: History,
    length: Int[Array, ""],
    draft: Draft,
    layout: Layout,
    logits: Float[Array, "rows vocab"],
) -> Walk:
    """One request's walk. A token at a time, so penalties, EOS and the cap act just as in plain decoding."""
    nodes = min(len(draft.tokens), len(layout.slots))
    tokens, parents = draft.tokens[:nodes], draft.parents[:nodes]
    computed = (layout.slots[:nodes] == CLEAN) & (jnp.arange(nodes) > 0)
    # In prefill the anchor is the prompt's last token, and nothing is committed after it.
    acceptable = computed & ~draft.anchor_only & (length >= history.prompt_length)

    def visit(carry: tuple[Walk, Array, Bool[Array, ""]]) -> tuple[Walk, Array, Array]:
        (history, path, count), node, _ = carry
        end = length + count + 1  # with this node committed
        seen = history.seen.at[tokens[node]].set(True)
        scores = logits[node]
        if decoder.method == "tidar":
            first_mask = logits[layout.block_rows(node, 1)[0][0]]
            scores = sampling.beta * scores + (1 - sampling.beta) * first_mask
        chosen = choose_token(scores, seen, sampling, history.seed, end, decoder.model.execution.ops)

        is_eos = jnp.isin(tokens[node], jnp.array(decoder.eos_ids, jnp.int32)) & (end > history.prompt_length)
        status = jnp.select(
            [is_eos, end >= history.limit, ~jnp.isfinite(scores.sum())],
            [Status.SAW_EOS.value, Status.AT_LIMIT.value, Status.NOT_FINITE.value],
            Status.RUNNING.value,
        ).astype(jnp.int32)
        history = history._replace(tokens=history.tokens.at[end].set(chosen, mode="drop"), seen=seen, status=status)
        matches = acceptable & (parents == node) & (tokens == chosen)
        goes_on = matches.any() & (status == Status.RUNNING)
        return Walk(history, path.at[count].set(node), count + 1), matches.argmax(), goes_on

    start = Walk(history, jnp.zeros(nodes, jnp.int32), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[2], visit, (start, jnp.int32(0), history.status == Status.RUNNING))[0]
