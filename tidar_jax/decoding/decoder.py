"""Everything about decoding that is fixed at compile time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tidar_jax.config.decoding import GenerationConfig, Method
from tidar_jax.config.errors import require, require_range
from tidar_jax.model.transformer import Transformer


@dataclass(frozen=True)
class Decoder:
    """Attributes:
    vocab_size: The tokenizer's. A model may have spare rows beyond it, which are never emitted.
    budgets: The row counts that a pass may have, rising. Each is one compiled program.
    """

    model: Transformer
    vocab_size: int
    eos_ids: tuple[int, ...]
    method: Method
    block_size: int
    budgets: tuple[int, ...]
    plain_drafts: bool

    @classmethod
    def create(cls, model: Transformer, vocab_size: int, eos_ids: Sequence[int], config: GenerationConfig) -> Self:
        drafter, vocab_size = model.drafter, min(vocab_size, model.config.vocab_size)
        method = config.method or ("adaptive" if drafter or config.rows else "ar")
        if method == "ar":
            return cls(model, vocab_size, tuple(eos_ids), method, 1, (1,), True)
        require(drafter, f"the method {method} needs a drafter, and this model has none: train one, or use ar")
        assert drafter
        size = config.block_size or drafter.block_size
        require_range("for this drafter, block_size", size, 2, drafter.block_size)
        budgets = {
            "adaptive": (config.rows or 8,),
            "anchor_lw": (size * size,),
            "unanchored": (1 + size, size + size * size),
        }.get(method, (size + size * size,))
        plain = config.plain_drafts or not drafter.head_width
        return cls(model, vocab_size, tuple(eos_ids), method, size, budgets, plain)

    @property
    def causal_blocks(self) -> bool:
        return self.model.drafter is not None and self.model.drafter.block_attention == "causal"

    @property
    def first_slot(self) -> int:
        """1 where blocks drop their first mask, whose output the anchor replaces anyway."""
        trained_without = self.model.drafter is not None and self.model.drafter.drop_first > 0
        return int(self.method == "anchor_lw" or (self.method == "adaptive" and trained_without))

    @property
    def nodes(self) -> int:
        """The size of a draft."""
        return self.budgets[-1] if self.method == "adaptive" else self.block_size
