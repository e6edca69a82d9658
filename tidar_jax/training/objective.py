"""The two recipes' losses. Both run the clean rows, then the mask rows against the clean rows' keys."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.attention.masks import KeyRange, RangeMask
from tidar_jax.config.training import ObjectiveConfig, Recipe
from tidar_jax.data.batches import Batch
from tidar_jax.model.draft_head import Copy, Proposal, best_tokens, find_copy, tokens_before
from tidar_jax.model.layers import Params
from tidar_jax.model.transformer import Rows, Transformer
from tidar_jax.training.blocks import MaskRows, mask_rows, sampled_blocks, tiled_blocks
from tidar_jax.training.chunks import sum_in_chunks

_COPY_ONLY_WEIGHT = 0.25  # of the draft head's loss with no mask to go on, as past a block's end

Metrics = dict[str, Array]


class _Targets(NamedTuple):
    """For each mask row. `teacher` is the clean row before it; `recent` and `copy` are for the draft head."""

    weight: Float[Array, " rows"]
    label: Int[Array, " rows"]
    teacher: Float[Array, "rows width"] | None
    recent: Int[Array, "rows longest_match"] | None
    copy: Copy | None


class _Outcome(NamedTuple):
    diffusion_loss: Float[Array, " rows"]
    head_loss: Float[Array, " rows"]
    teacher_loss: Float[Array, " rows"]
    plain_draft: Int[Array, " rows"]
    draft: Int[Array, " rows"]


@dataclass(frozen=True)
class Objective:
    """`whole_blocks` computes every slot of every block, which evaluation wants."""

    model: Transformer
    recipe: Recipe
    config: ObjectiveConfig
    mask_rows: int
    whole_blocks: bool = False

    def __call__(self, trained: Params, frozen: Params, batch: Batch, key: Array) -> tuple[Array, Metrics]:
        masks = jax.vmap(self.masks_for)(batch, jax.random.split(key, len(batch.tokens)))
        clean, masked = self.hidden_states(frozen | trained, batch, masks)
        diffusion, metrics = self._diffusion_loss(trained, frozen, batch, masks, clean, masked)
        if self.recipe == "adapter":
            return diffusion, {**metrics, "loss": diffusion}
        causal, alpha = self._causal_loss(trained, batch, clean), self.config.alpha
        loss = (alpha * causal + diffusion) / (1 + alpha)
        return loss, {**metrics, "loss": loss, "causal_loss": causal}

    def masks_for(self, sequence: Batch, key: Array) -> MaskRows:
        drafter = self.model.drafter
        assert drafter
        if self.recipe == "full":
            blocks = tiled_blocks(key, len(sequence.tokens), drafter)
        else:
            blocks = sampled_blocks(key, sequence, drafter, self.config.slot_decay if self._varies_width else 1.0)
        return mask_rows(sequence, blocks, self.mask_rows, drafter)

    def hidden_states(self, params: Params, batch: Batch, masks: MaskRows) -> tuple[Array, Array]:
        """Of the clean rows and of the mask rows. The clean pass has no backward unless the base is trained."""
        index = jnp.broadcast_to(jnp.arange(batch.tokens.shape[1]), batch.tokens.shape)
        causal = RangeMask(own=KeyRange(index - batch.positions, index + 1))
        clean, context = self.model.forward({"params": params["params"]}, Rows(batch.tokens, batch.positions), causal)
        return clean, self.model.forward(params, masks.rows, masks.mask, context)[0]

    @property
    def _varies_width(self) -> bool:
        assert self.model.drafter
        return self.model.drafter.block_attention == "causal" and not self.whole_blocks and self.config.vary_width

    @property
    def _chunk(self) -> int:
        return 128 if self.model.execution.platform == "cpu" else 2048

    def _causal_loss(self, trained: Params, batch: Batch, clean: Float[Array, "batch length width"]) -> Array:
        def chunk_loss(output: Array, hidden: Array, facts: tuple[Array, Array]) -> tuple[Array, None]:
            weight, label = facts
            logits = self.model.execution.matmul(hidden, output)
            return weight @ (jax.nn.logsumexp(logits, -1) - _pick(logits, label)), None

        # A document's first token is never a target, so no row is asked to predict the next document.
        counts, labels = (jnp.roll(x, -1, axis=1).ravel() for x in (batch.is_target, batch.tokens))
        facts = counts / jnp.maximum(counts.sum(), 1), labels
        return sum_in_chunks(chunk_loss, self.model.output_weights(trained), _flat(clean), facts, self._chunk)[0]

    def _diffusion_loss(
        self, trained: Params, frozen: Params, batch: Batch, masks: MaskRows, clean: Array, masked: Array
    ) -> tuple[Array, Metrics]:
        """The masks' loss plus the draft head's."""
        assert self.model.drafter and masks.rows.slots is not None
        slots, is_adapter = masks.rows.slots, self.recipe == "adapter"
        decay = self.config.slot_decay if is_adapter and not self._varies_width else 1.0
        weight = masks.has_target * decay ** jnp.maximum(slots - 1, 0)
        recent, copy = jax.vmap(_head_inputs)(batch, masks) if self.model.draft_head() else (None, None)
        teacher = jnp.take_along_axis(clean, masks.index[..., None] - 1, axis=1) if is_adapter else None
        label = jnp.take_along_axis(batch.tokens, masks.index, axis=1)
        targets = _Targets(weight / jnp.maximum(weight.sum(), 1e-9), label, teacher, recent, copy)

        def chunk_loss(weights: Params, hidden: Array, targets: _Targets) -> tuple[Array, _Outcome]:
            output = self.model.output_weights(frozen) if is_adapter else weights["output"]
            outcome = self._judge(output, weights["head"], hidden, targets)
            return targets.weight @ (outcome.diffusion_loss + outcome.head_loss), outcome

        weights = {
            "head": trained["drafter"].get("head"),
            "output": None if is_adapter else self.model.output_weights(trained),
        }
        targets = jax.tree.map(_flat, targets)
        loss, outcome = sum_in_chunks(chunk_loss, weights, _flat(masked), targets, self._chunk)
        metrics = {
            "causal_loss": targets.weight @ outcome.teacher_loss,
            "diffusion_loss": targets.weight @ outcome.diffusion_loss,
            **({"head_loss": targets.weight @ outcome.head_loss} if self.model.draft_head() else {}),
        }
        for name, draft in (("draft", outcome.draft), ("plain_draft", outcome.plain_draft)):
            is_right = draft.reshape(label.shape) == label
            metrics[f"{name}_accuracy"], metrics[f"{name}_run"] = _accuracy(
                is_right, masks, self.model.drafter.block_size
            )
        return loss, metrics

    def _judge(
        self, output: Array, head_weights: Params, hidden: Float[Array, "rows width"], targets: _Targets
    ) -> _Outcome:
        matmul = self.model.execution.matmul
        logits = matmul(hidden, output)
        log_chances = jax.nn.log_softmax(logits)
        teacher_loss = jnp.zeros(len(hidden))
        if targets.teacher is None or self.config.distance == "data":
            wanted = jax.nn.one_hot(targets.label, logits.shape[1])
            loss = -(wanted * log_chances).sum(-1)
        else:
            teacher = matmul(targets.teacher, output)
            teacher_loss = jax.nn.logsumexp(teacher, -1) - _pick(teacher, targets.label)
            log_wanted = jax.nn.log_softmax(teacher / self.config.teacher_temperature)
            wanted = jnp.exp(log_wanted)
            loss = (wanted * (log_wanted - log_chances)).sum(-1)
            if self.config.distance == "tv":
                loss = 0.2 * loss + 2 * jnp.abs(wanted - jnp.exp(log_chances)).sum(-1)

        candidates = best_tokens(logits)
        if (head := self.model.draft_head()) is None:
            return _Outcome(loss, jnp.zeros_like(loss), teacher_loss, candidates[:, 0], candidates[:, 0])
        assert targets.recent is not None and targets.copy is not None
        # Computed again and not gathered, since a gather's gradient would be as large as the logits.
        candidate_logits = jnp.einsum("rcw,rw->rc", output[candidates].astype(jnp.float32), hidden)

        def head_outcome(present: bool, candidates: Array, logits: Array) -> tuple[Array, Array]:
            proposal = Proposal(hidden, candidates, logits, jnp.full(len(hidden), present))
            tokens, scores = head.score(head_weights, proposal, targets.recent, targets.copy, output)
            named = jnp.where(scores[:, :-1] > -1e8, jnp.take_along_axis(wanted, tokens, -1), 0)
            shares = jnp.hstack([named, jnp.maximum(1 - named.sum(-1, keepdims=True), 0)])
            return -(shares * jax.nn.log_softmax(scores)).sum(-1), _pick(tokens, scores[:, :-1].argmax(-1))

        head_loss, draft = head_outcome(True, candidates, candidate_logits)
        head_loss += _COPY_ONLY_WEIGHT * head_outcome(False, candidates[:, :1], candidate_logits[:, :1])[0]
        return _Outcome(loss, head_loss, teacher_loss, candidates[:, 0], draft)


def _head_inputs(sequence: Batch, masks: MaskRows) -> tuple[Array, Copy]:
    """As in decoding: a draft follows the drafts before it, and may copy from no further than the anchor."""
    assert masks.mask.context is not None
    document_start, anchor = masks.mask.context.start, masks.mask.context.stop
    recent = tokens_before(sequence.tokens, masks.index, document_start)
    return recent, find_copy(sequence.tokens, recent, document_start, jnp.minimum(anchor + 1, masks.index))


def _accuracy(is_right: Bool[Array, "batch rows"], masks: MaskRows, block_size: int) -> tuple[Array, Array]:
    """Each slot's accuracy, and the mean run of tokens that a block yields: its anchor and its leading hits."""
    assert masks.rows.slots is not None
    in_slot = (masks.rows.slots[..., None] == jnp.arange(block_size)) & masks.has_target[..., None]
    misses = ~is_right & (masks.rows.slots > 0)
    so_far = misses.cumsum(1)
    unbroken = so_far == jnp.take_along_axis(so_far - misses, masks.mask.own.start, axis=1)

    def by_slot(hits: Array) -> Array:
        return (hits[..., None] & in_slot).sum((0, 1)) / jnp.maximum(in_slot.sum((0, 1)), 1)

    return by_slot(is_right), 1 + by_slot(unbroken)[1:].sum()


def _pick(values: Float[Array, "rows choices"], choice: Int[Array, " rows"]) -> Float[Array, " rows"]:
    return jnp.take_along_axis(values, choice[:, None], axis=-1)[:, 0]


def _flat(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])
