"""The two recipes' losses. Both run the clean rows, and then the mask rows against the clean rows' keys."""

import abc
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.config.errors import InputError
from tidar_jax.config.model import DrafterConfig, LayerConfig, ModelConfig
from tidar_jax.config.training import ObjectiveConfig
from tidar_jax.data.batches import Batch
from tidar_jax.model.draft_head import RULED_OUT, Matches, Proposal, best_tokens, prompt_lookup, tokens_before
from tidar_jax.model.transformer import Rows, Transformer
from tidar_jax.model.weights import Params
from tidar_jax.ops.attention import RangeMask
from tidar_jax.ops.sharding import batch_shards, by_batch
from tidar_jax.training.masking import (
    Examples,
    MaskRows,
    clean_keys,
    mask_rows,
    randomly_masked,
    sampled_blocks,
    tiled_blocks,
)
from tidar_jax.training.trainer import Loss, Metrics


@dataclass(frozen=True)
class MaskLoss(Loss):
    """What the recipes share.

    Attributes:
        whole_blocks: Compute every slot of every block, which evaluation wants.
    """

    config: ObjectiveConfig = ObjectiveConfig()
    whole_blocks: bool = False

    def examples(self, model: Transformer, batch: Batch, key: Array) -> Examples:
        """Each sequence has a key of its own, so its blocks depend on neither the mesh nor the micro-batches."""
        drafter = _drafter(model)
        masks = jax.vmap(functools.partial(self.masks_for, drafter))(batch, jax.random.split(key, len(batch.tokens)))
        return Examples.of(batch, masks, drafter.block_size, self._slot_weight_decay(drafter))

    @abc.abstractmethod
    def masks_for(self, drafter: DrafterConfig, sequence: Batch, key: Array) -> MaskRows: ...

    def hidden_states(self, model: Transformer, weights: Params, examples: Examples) -> tuple[Array, Array]:
        """Of the clean rows and of the mask rows. The clean pass has no backward unless the base is trained."""
        batch, masks = examples.batch, examples.masks
        seen = RangeMask(jax.vmap(clean_keys, (0, 0, None))(batch, masks, _drafter(model)))
        clean, past = model.forward({"params": weights["params"]}, Rows(batch.tokens, batch.positions), seen)
        return clean, model.forward(weights, masks.rows(batch), masks.mask, past)[0]

    def held_out(self) -> Self:
        return dataclasses.replace(self, whole_blocks=True)

    def _slot_weight_decay(self, drafter: DrafterConfig) -> float:
        return 1.0

    def _draft_loss(
        self,
        model: Transformer,
        weights: Params,
        examples: Examples,
        clean: Array,
        masked: Array,
        teacher: Array | None,
    ) -> tuple[Array, Metrics]:
        """The diffusion term, plus the draft head's loss if there is a head."""
        batch, masks, has_head = examples.batch, examples.masks, _drafter(model).head_width > 0
        label, output = jnp.take_along_axis(batch.tokens, masks.index, axis=1), model.output_weights(weights)
        head_inputs = jax.vmap(_head_inputs)(batch, masks, clean) if has_head else None
        targets = Targets(examples.mask_weight, label, teacher, head_inputs)

        def chunk_loss(trained: tuple[Array | None, Params], hidden: Array, targets: Targets) -> tuple[Array, Outcome]:
            its_output = output if trained[0] is None else trained[0]
            outcome = draft_losses(model, its_output, trained[1], hidden, targets, self.config.teacher_temperature)
            return (targets.weight * (outcome.diffusion_loss + outcome.head_loss)).sum(), outcome

        trained = output if "params" in self.trains else None, weights["drafter"].get("head")
        loss, outcome = sum_in_chunks(chunk_loss, trained, masked, targets, _chunk(model, "params" in self.trains))
        terms = {"causal_loss": outcome.teacher_loss, "diffusion_loss": outcome.diffusion_loss}
        drafts = {"draft": outcome.draft}
        if has_head:
            terms["head_loss"], drafts["plain_draft"] = outcome.head_loss, outcome.plain_draft
        metrics = {name: (targets.weight * term).sum() for name, term in terms.items()}
        for name, draft in drafts.items():
            metrics[f"{name}_accuracy"], metrics[f"{name}_run"] = examples.accuracy(draft == label)
        return loss, metrics


class AdapterLoss(MaskLoss):
    """The recipe `adapter`: masks at sampled places learn the frozen model's own distribution."""

    trains = ("drafter",)

    def __call__(self, model: Transformer, weights: Params, examples: Examples) -> tuple[Array, Metrics]:
        clean, masked = self.hidden_states(model, weights, examples)
        return examples.mean(self._draft_loss(model, weights, examples, clean, masked, examples.teacher_rows(clean)))

    def masks_for(self, drafter: DrafterConfig, sequence: Batch, key: Array) -> MaskRows:
        blocks = sampled_blocks(key, sequence, drafter, self.config.slot_decay if self._cuts_blocks(drafter) else 1.0)
        return mask_rows(sequence, blocks, self.config.sampled_rows(len(sequence.tokens)), drafter)

    def flops(self, model: Transformer, examples: Examples) -> Float[Array, ""]:
        """Frozen weights halve the masks' backward pass, and each mask needs its teacher's logits."""
        clean, _, masked, mask_logits = _forward_flops(model.config, examples)
        return clean + 2 * masked + 3 * mask_logits

    def _slot_weight_decay(self, drafter: DrafterConfig) -> float:
        return 1.0 if self._cuts_blocks(drafter) else self.config.slot_decay

    def _cuts_blocks(self, drafter: DrafterConfig) -> bool:
        """If so, a later slot counts for less by being computed less often."""
        return drafter.block_attention == "causal" and not self.whole_blocks


class FullLoss(MaskLoss):
    """The recipe `full`, which is the paper's: a causal and a diffusion term, over blocks that tile the sequence."""

    def __call__(self, model: Transformer, weights: Params, examples: Examples) -> tuple[Array, Metrics]:
        (clean, masked), alpha = self.hidden_states(model, weights, examples), self.config.alpha
        if self.config.masking == "none":  # the compiler drops the mask rows
            loss = causal_loss(model, weights, examples, clean)
            return examples.mean((loss, {"causal_loss": loss}))
        loss, metrics = self._draft_loss(model, weights, examples, clean, masked, teacher=None)
        if alpha:
            metrics["causal_loss"] = causal_loss(model, weights, examples, clean)
            loss = (alpha * metrics["causal_loss"] + loss) / (1 + alpha)
        return examples.mean((loss, metrics))

    def masks_for(self, drafter: DrafterConfig, sequence: Batch, key: Array) -> MaskRows:
        length = len(sequence.tokens)
        masks = mask_rows(sequence, tiled_blocks(key, length, drafter), length, drafter)
        is_random = self.config.masking == "random"
        return randomly_masked(jax.random.fold_in(key, 2), masks, drafter) if is_random else masks

    def flops(self, model: Transformer, examples: Examples) -> Float[Array, ""]:
        """The backward pass is twice the forward."""
        clean, logits, masked, mask_logits = _forward_flops(model.config, examples)
        return 3 * (clean + logits + (self.config.masking != "none") * (masked + mask_logits))


LOSSES: dict[str, Any] = {"adapter": AdapterLoss, "full": FullLoss}


def causal_loss(
    model: Transformer, weights: Params, examples: Examples, clean: Float[Array, "batch length width"]
) -> Array:
    def chunk_loss(output: Array, hidden: Array, targets: tuple[Array, Array]) -> tuple[Array, None]:
        weight, label = targets
        return (weight * cross_entropy(model.unembed(output, hidden), label)).sum(), None

    targets = examples.causal_weight, jnp.roll(examples.batch.tokens, -1, axis=1)
    return sum_in_chunks(chunk_loss, model.output_weights(weights), clean, targets, _chunk(model, True))[0]


def _forward_flops(config: ModelConfig, examples: Examples) -> tuple[Any, ...]:
    """Of the clean rows, their logits, the masks and theirs. LoRA, the draft head and unseen keys do not count."""
    batch, masks = examples.batch, examples.masks
    logits = 2.0 * config.vocab_size * config.width

    def in_layer(layer: LayerConfig, keys_seen: Array) -> Array:
        heads, seen = config.heads + layer.qkv_heads(config.heads), keys_seen.clip(max=layer.window or None)
        weights = config.width * (heads * layer.head_dim + 3 * (layer.mlp_width + config.per_layer_width))
        return 2.0 * weights * seen.size + 4.0 * config.heads * layer.head_dim * seen.sum(dtype=float)

    def layers(keys_seen: Array) -> Any:
        return sum(count * in_layer(layer, keys_seen) for layer, count in Counter(config.each_layer).items())

    masked = layers(masks.new.stop - masks.new.start + masks.past.stop - masks.past.start)
    return layers(jnp.asarray(batch.positions) + 1), logits * batch.tokens.size, masked, logits * masks.slots.size


def _drafter(model: Transformer) -> DrafterConfig:
    if model.drafter is None:
        raise InputError("this loss trains masks, and the model has none; give it some with model.with_drafter()")
    return model.drafter


def _chunk(model: Transformer, trains_output: bool) -> int:
    """Fresh memory is slow on a CPU, but each chunk also adds up a whole gradient of the output matrix."""
    return 2048 if model.execution.on_accelerator else 512 if trains_output else 128


# The loss of each row in a chunk: the only place in training where logits exist.

_LOOKUP_ONLY_WEIGHT = 0.25  # of the loss with no mask, for a head that then has only prompt lookup to go on


class HeadInputs(NamedTuple):
    recent: Int[Array, "*rows longest_match"]
    matches: Matches
    slot: Int[Array, " *rows"]
    verified: Float[Array, "*rows width"]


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


def _head_inputs(sequence: Batch, masks: MaskRows, clean: Float[Array, "length width"]) -> HeadInputs:
    """As in decoding: a draft follows the drafts before it, and looks up no further than the anchor."""
    document_start, anchor = masks.past.start, masks.past.stop
    recent = tokens_before(sequence.tokens, masks.index, document_start)
    matches = prompt_lookup(sequence.tokens, recent, document_start, jnp.minimum(anchor + 1, masks.index))
    return HeadInputs(recent, matches, masks.slots, clean[anchor - 1])


def cross_entropy(logits: Float[Array, "rows vocab"], label: Int[Array, " rows"]) -> Float[Array, " rows"]:
    is_label = jnp.arange(logits.shape[1]) == label[:, None]  # a gather's gradient would be one more pass over them
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)


def draft_losses(
    model: Transformer,
    output: Float[Array, "vocab width"],
    head_weights: Params,
    hidden: Float[Array, "rows width"],
    targets: Targets,
    teacher_temperature: float,
) -> Outcome:
    logits, nothing = model.unembed(output, hidden), jnp.zeros(len(hidden))
    if targets.teacher is None:
        teacher_probs, teacher_loss, loss = None, nothing, cross_entropy(logits, targets.label)
    else:
        teacher = model.unembed(output, targets.teacher)
        teacher_log_probs = jax.nn.log_softmax(teacher / teacher_temperature)
        teacher_probs, teacher_loss = jnp.exp(teacher_log_probs), cross_entropy(teacher, targets.label)
        loss = jax.nn.logsumexp(logits, -1) + (teacher_probs * (teacher_log_probs - logits)).sum(-1)  # KL
    if targets.head_inputs is None:
        return Outcome(teacher_loss, loss, nothing, logits.argmax(-1), logits.argmax(-1))

    def target_probs(tokens: Int[Array, "rows choices"]) -> Array:
        return (
            tokens == targets.label[:, None]
            if teacher_probs is None
            else jnp.take_along_axis(teacher_probs, tokens, -1)
        )

    candidates = best_tokens(logits, model.execution)
    head_loss, draft = _head_loss(model, output, head_weights, hidden, candidates, targets.head_inputs, target_probs)
    return Outcome(teacher_loss, loss, head_loss, candidates[:, 0], draft)


def _head_loss(
    model: Transformer,
    output: Float[Array, "vocab width"],
    weights: Params,
    hidden: Float[Array, "rows width"],
    candidates: Int[Array, "rows candidates"],
    inputs: HeadInputs,
    target_probs: Callable[[Array], Array],
) -> tuple[Float[Array, " rows"], Int[Array, " rows"]]:
    """Cross-entropy over the head's choices and "none of these", with the mask and without, and its first choice."""
    head = model.draft_head()
    assert head
    # Computed again and not gathered, since a gather's gradient would be as large as the logits.
    logits = jnp.einsum("rcw,rw->rc", model.execution.look_up(output, candidates), hidden)
    logits = model.cap(logits) if model.cap else logits

    def loss_of(proposal: Proposal) -> tuple[Array, Array]:
        tokens, scores = head.score(weights, proposal, inputs.recent, inputs.matches, output)
        named = jnp.where(scores[:, :-1] > RULED_OUT, target_probs(tokens), 0.0)
        shares = jnp.hstack([named, jnp.maximum(1 - named.sum(-1, keepdims=True), 0)])
        return -(shares * jax.nn.log_softmax(scores)).sum(-1), _pick(tokens, scores[:, :-1].argmax(-1))

    proposal = Proposal(inputs.slot, inputs.verified, hidden, candidates, logits, jnp.ones(len(hidden), bool))
    loss, draft = loss_of(proposal)
    no_mask = proposal._replace(tokens=candidates[:, :1], logits=logits[:, :1], present=~proposal.present)
    return loss + (1 if head.vocab else _LOOKUP_ONLY_WEIGHT) * loss_of(no_mask)[0], draft


def _pick(values: Float[Array, "rows choices"], choice: Int[Array, " rows"]) -> Float[Array, " rows"]:
    return jnp.take_along_axis(values, choice[:, None], axis=-1)[:, 0]


# Summing over rows a chunk at a time, so that only one chunk's logits ever exist.

# (weights, hidden, targets) -> (the chunk's summed loss, any numbers with one entry a row)
ChunkLoss = Callable[[Any, Array, Any], tuple[Float[Array, ""], Any]]


def sum_in_chunks(
    chunk_loss: ChunkLoss, weights: Any, hidden: Float[Array, "batch rows width"], targets: Any, size: int
) -> tuple[Float[Array, ""], Any]:
    """Differentiable in `weights` and `hidden`. `targets` has one entry a row; all zeros must mean no loss.

    Each chunk's gradient is taken while its logits are at hand, so the backward pass recomputes nothing.
    A chunk has `size` rows from each device's own sequences.
    """
    (batch, rows), shards = hidden.shape[:2], batch_shards()
    count = batch // shards * rows
    size = min(size, count)

    def chunked(x: Array) -> Array:
        rest = x.shape[2:]
        padded = jnp.pad(x.reshape(shards, count, *rest), [(0, 0), (0, -count % size)] + [(0, 0)] * len(rest))
        return padded.reshape(shards, -1, size, *rest).swapaxes(0, 1).reshape(-1, shards * size, *rest)

    def joined(x: Array) -> Array:
        return x.reshape(-1, shards, size).swapaxes(0, 1).reshape(shards, -1)[:, :count].reshape(batch, rows)

    def loss_of(weights: Any, *chunk: Any) -> tuple[Array, Any]:
        return chunk_loss(weights, *jax.tree.map(by_batch, chunk))

    @jax.custom_vjp
    def total(weights: Any, hidden: Array, targets: Any) -> tuple[Array, Any]:
        losses, extras = jax.lax.map(lambda chunk: loss_of(weights, *chunk), (hidden, targets))
        return losses.sum(), extras

    def forward(weights: Any, hidden: Array, targets: Any) -> tuple[tuple[Array, Any], Any]:
        def add_chunk(so_far: Any, chunk: tuple[Array, Any]) -> tuple[Any, Any]:
            result, (to_weights, to_hidden) = jax.value_and_grad(loss_of, (0, 1), has_aux=True)(weights, *chunk)
            return jax.tree.map(jnp.add, so_far, to_weights), (result, to_hidden)

        zeros = jax.tree.map(jnp.zeros_like, weights)
        to_weights, ((losses, extras), to_hidden) = jax.lax.scan(add_chunk, zeros, (hidden, targets))
        return (losses.sum(), extras), (to_weights, to_hidden)

    total.defvjp(forward, lambda gradients, seed: (*jax.tree.map(lambda g: g * seed[0], gradients), None))
    loss, extras = total(weights, chunked(hidden), jax.tree.map(chunked, jax.lax.stop_gradient(targets)))
    return loss, jax.tree.map(joined, extras)
