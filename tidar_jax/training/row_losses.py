"""The loss of each row in a chunk: the only place in training where logits exist."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.model.draft_head import RULED_OUT, Copies, Proposal, best_tokens
from tidar_jax.model.layers import Params
from tidar_jax.model.transformer import Transformer

_COPY_ONLY_WEIGHT = 0.25  # of the draft head's loss with no mask to go on, as past a block's end


class HeadInputs(NamedTuple):
    recent: Int[Array, "*rows longest_match"]
    copies: Copies


class Targets(NamedTuple):
    """For each mask row. `teacher` is the frozen clean row before it; without one, the label is the target."""

    weight: Float[Array, " *rows"]
    label: Int[Array, " *rows"]
    teacher: Float[Array, "*rows width"] | None
    head_inputs: HeadInputs | None


class Outcome(NamedTuple):
    """`draft` is the draft head's choice, and `plain_draft` the mask's own."""

    teacher_loss: Float[Array, " rows"]
    diffusion_loss: Float[Array, " rows"]
    head_loss: Float[Array, " rows"]
    plain_draft: Int[Array, " rows"]
    draft: Int[Array, " rows"]


def cross_entropy(logits: Float[Array, "rows vocab"], label: Int[Array, " rows"]) -> Float[Array, " rows"]:
    return jax.nn.logsumexp(logits, -1) - _pick(logits, label)


def judge_masks(
    model: Transformer,
    output: Float[Array, "vocab width"],
    head_weights: Params,
    hidden: Float[Array, "rows width"],
    targets: Targets,
    teacher_temperature: float,
) -> Outcome:
    logits, nothing = model.execution.matmul(hidden, output), jnp.zeros(len(hidden))
    if targets.teacher is None:
        wanted, teacher_loss, loss = None, nothing, cross_entropy(logits, targets.label)
    else:
        teacher = model.execution.matmul(targets.teacher, output)
        log_wanted = jax.nn.log_softmax(teacher / teacher_temperature)
        wanted, teacher_loss = jnp.exp(log_wanted), cross_entropy(teacher, targets.label)
        loss = jax.nn.logsumexp(logits, -1) + (wanted * (log_wanted - logits)).sum(-1)  # KL
    if targets.head_inputs is None:
        return Outcome(teacher_loss, loss, nothing, logits.argmax(-1), logits.argmax(-1))

    def wanted_share(tokens: Int[Array, "rows choices"]) -> Array:
        return tokens == targets.label[:, None] if wanted is None else jnp.take_along_axis(wanted, tokens, -1)

    candidates = best_tokens(logits, model.execution)
    head_loss, draft = _judge_head(model, output, head_weights, hidden, candidates, targets.head_inputs, wanted_share)
    return Outcome(teacher_loss, loss, head_loss, candidates[:, 0], draft)


def _judge_head(
    model: Transformer,
    output: Float[Array, "vocab width"],
    weights: Params,
    hidden: Float[Array, "rows width"],
    candidates: Int[Array, "rows candidates"],
    inputs: HeadInputs,
    wanted_share: Callable[[Array], Array],
) -> tuple[Float[Array, " rows"], Int[Array, " rows"]]:
    """Cross-entropy over the head's choices and "none of these", and its first choice."""
    head = model.draft_head()
    assert head
    # Computed again and not gathered, since a gather's gradient would be as large as the logits.
    logits = jnp.einsum("rcw,rw->rc", model.execution.look_up(output, candidates), hidden)

    def judge(proposal: Proposal) -> tuple[Array, Array]:
        tokens, scores = head.score(weights, proposal, inputs.recent, inputs.copies, output)
        named = jnp.where(scores[:, :-1] > RULED_OUT, wanted_share(tokens), 0.0)
        shares = jnp.hstack([named, jnp.maximum(1 - named.sum(-1, keepdims=True), 0)])
        return -(shares * jax.nn.log_softmax(scores)).sum(-1), _pick(tokens, scores[:, :-1].argmax(-1))

    present = jnp.ones(len(hidden), bool)
    loss, draft = judge(Proposal(hidden, candidates, logits, present))
    copy_only_loss, _ = judge(Proposal(hidden, candidates[:, :1], logits[:, :1], ~present))
    return loss + _COPY_ONLY_WEIGHT * copy_only_loss, draft


def _pick(values: Float[Array, "rows choices"], choice: Int[Array, " rows"]) -> Float[Array, " rows"]:
    return jnp.take_along_axis(values, choice[:, None], axis=-1)[:, 0]
