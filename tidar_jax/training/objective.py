"""The two recipes' losses. Both run the clean rows, then the mask rows against the clean rows' keys."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tidar_jax.attention.masks import KeyRange, RangeMask
from tidar_jax.config.model import DrafterConfig
from tidar_jax.config.training import ObjectiveConfig, Recipe
from tidar_jax.data.batches import Batch
from tidar_jax.model.draft_head import find_copies, tokens_before
from tidar_jax.model.layers import Params
from tidar_jax.model.transformer import Rows, Transformer
from tidar_jax.training.blocks import MaskRows, mask_rows, sampled_blocks, tiled_blocks
from tidar_jax.training.chunks import sum_in_chunks
from tidar_jax.training.row_losses import HeadInputs, Outcome, Targets, cross_entropy, judge_masks

Metrics = dict[str, Array]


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
        loss, metrics = self._mask_loss(trained, frozen, masked, self._targets(batch, masks, clean), masks)
        if self.recipe == "full":
            metrics["causal_loss"] = self._causal_loss(trained, batch, clean)
            loss = (self.config.alpha * metrics["causal_loss"] + loss) / (1 + self.config.alpha)
        return loss, {"loss": loss, **metrics}

    def masks_for(self, sequence: Batch, key: Array) -> MaskRows:
        if self.recipe == "full":
            blocks = tiled_blocks(key, len(sequence.tokens), self._drafter)
        else:
            blocks = sampled_blocks(key, sequence, self._drafter, self.config.slot_decay if self._varies_width else 1.0)
        return mask_rows(sequence, blocks, self.mask_rows, self._drafter)

    def hidden_states(self, params: Params, batch: Batch, masks: MaskRows) -> tuple[Array, Array]:
        """Of the clean rows and of the mask rows. The clean pass has no backward unless the base is trained."""
        index = jnp.broadcast_to(jnp.arange(batch.tokens.shape[1]), batch.tokens.shape)
        causal = RangeMask(own=KeyRange(index - batch.positions, index + 1))
        clean, context = self.model.forward({"params": params["params"]}, Rows(batch.tokens, batch.positions), causal)
        return clean, self.model.forward(params, masks.rows, masks.mask, context)[0]

    def _causal_loss(self, trained: Params, batch: Batch, clean: Float[Array, "batch length width"]) -> Array:
        def chunk_loss(output: Array, hidden: Array, facts: tuple[Array, Array]) -> tuple[Array, None]:
            weight, label = facts
            return (weight * cross_entropy(self.model.execution.matmul(hidden, output), label)).sum(), None

        # A document's first token is never a target, so no row is asked to predict the next document.
        counts, labels = (jnp.roll(x, -1, axis=1) for x in (batch.is_target, batch.tokens))
        facts = counts / jnp.maximum(counts.sum(), 1), labels
        return sum_in_chunks(chunk_loss, self.model.output_weights(trained), clean, facts, self._chunk)[0]

    def _targets(self, batch: Batch, masks: MaskRows, clean: Float[Array, "batch length width"]) -> Targets:
        is_adapter = self.recipe == "adapter"
        decay = self.config.slot_decay if is_adapter and not self._varies_width else 1.0
        weight = masks.has_target * decay ** jnp.maximum(masks.slots - 1, 0)
        return Targets(
            weight=weight / jnp.maximum(weight.sum(), 1e-9),
            label=jnp.take_along_axis(batch.tokens, masks.index, axis=1),
            teacher=jnp.take_along_axis(clean, masks.index[..., None] - 1, axis=1) if is_adapter else None,
            head_inputs=jax.vmap(_head_inputs)(batch, masks) if self._drafter.head_width else None,
        )

    def _mask_loss(
        self, trained: Params, frozen: Params, masked: Array, targets: Targets, masks: MaskRows
    ) -> tuple[Array, Metrics]:
        """The diffusion term, plus the draft head's loss if there is a head."""

        def chunk_loss(weights: tuple[Array | None, Params], hidden: Array, targets: Targets) -> tuple[Array, Outcome]:
            output = self.model.output_weights(frozen) if weights[0] is None else weights[0]
            outcome = judge_masks(self.model, output, weights[1], hidden, targets, self.config.teacher_temperature)
            return (targets.weight * (outcome.diffusion_loss + outcome.head_loss)).sum(), outcome

        weights = self.model.output_weights(trained) if self.recipe == "full" else None, trained["drafter"].get("head")
        loss, outcome = sum_in_chunks(chunk_loss, weights, masked, targets, self._chunk)
        terms = {"causal_loss": outcome.teacher_loss, "diffusion_loss": outcome.diffusion_loss}
        drafts = {"draft": outcome.draft}
        if self._drafter.head_width:
            terms["head_loss"], drafts["plain_draft"] = outcome.head_loss, outcome.plain_draft
        metrics = {name: (targets.weight * term).sum() for name, term in terms.items()}
        for name, draft in drafts.items():
            scores = _accuracy(draft == targets.label, masks, self._drafter.block_size)
            metrics[f"{name}_accuracy"], metrics[f"{name}_run"] = scores
        return loss, metrics

    @property
    def _drafter(self) -> DrafterConfig:
        assert self.model.drafter
        return self.model.drafter

    @property
    def _varies_width(self) -> bool:
        return self._drafter.block_attention == "causal" and not self.whole_blocks

    @property
    def _chunk(self) -> int:
        return 128 if self.model.execution.platform == "cpu" else 2048


def _head_inputs(sequence: Batch, masks: MaskRows) -> HeadInputs:
    """As in decoding: a draft follows the drafts before it, and may copy from no further than the anchor."""
    document_start, anchor = masks.context.start, masks.context.stop
    recent = tokens_before(sequence.tokens, masks.index, document_start)
    return HeadInputs(
        recent, find_copies(sequence.tokens, recent, document_start, jnp.minimum(anchor + 1, masks.index))
    )


def _accuracy(is_right: Bool[Array, "batch rows"], masks: MaskRows, block_size: int) -> tuple[Array, Array]:
    """Each slot's accuracy, and the mean run of tokens that a block yields: its anchor and its leading hits."""
    in_slot = (masks.slots[..., None] == jnp.arange(block_size)) & masks.has_target[..., None]
    misses = ~is_right & (masks.slots > 0)
    so_far = misses.cumsum(1)
    unbroken = so_far == jnp.take_along_axis(so_far - misses, masks.own.start, axis=1)

    def by_slot(hits: Array) -> Array:
        return (hits[..., None] & in_slot).sum((0, 1)) / jnp.maximum(in_slot.sum((0, 1)), 1)

    return by_slot(is_right), 1 + by_slot(unbroken)[1:].sum()
