"""Decoding methods. Each lays out a pass: which nodes of the draft it verifies, and which masks hang from them.

A *row* is one token position of a pass.
"""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.errors import InputError, require_range
from tidar_jax.config.model import DrafterConfig
from tidar_jax.decoding.state import Draft, State
from tidar_jax.model.transformer import CLEAN, Rows

# The tokens that a block's first useful mask adds to the next pass: fewer beside a head that can draft without it.
_MASK_GAIN, _MASK_GAIN_BESIDE_HEAD = 0.35, 0.2
_GAIN_DECAY = 0.6  # from each mask to the next

# In plain passes. Where drafting never pays, the tries cost no more than the savings rate.
_SAVED_PER_PLAIN_PASS = 0.02
_CREDIT_TO_RESUME = 1.0
_MOST_CREDIT = 16.0


class Layout(NamedTuple):
    """For each row, its node of the draft, and its slot in that node's block or CLEAN.

    Node i is verified only if it is the clean row i, and its ancestors are verified. Row 0 is always the anchor.
    """

    nodes: Int[Array, "*batch rows"]
    slots: Int[Array, "*batch rows"]

    @classmethod
    def grid(cls, nodes: int, slots: range) -> "Layout":
        """The same block on each of the first nodes: the paper's pass, and with one node and no slots, `ar`."""
        clean = [(node, CLEAN) for node in range(nodes)]
        masks = [(node, slot) for node in range(nodes) for slot in slots]
        return cls(*(jnp.array(column, jnp.int32) for column in zip(*clean, *masks, strict=True)))

    def holds_node(self, nodes: int) -> Bool[Array, " rows"]:
        """Whether each row computes the node of its own index, in a draft of this many."""
        index = jnp.arange(len(self.slots))
        return (self.slots == CLEAN) & (self.nodes == index) & (index < nodes)

    def block_rows(self, node: Array, block_size: int) -> tuple[Int[Array, " slots"], Bool[Array, " slots"]]:
        """Where each slot of a node's block is, and whether it is there at all."""
        found = (self.nodes == node) & (self.slots == jnp.arange(block_size)[:, None])
        return found.argmax(-1), found.any(-1)

    def unfold(self, draft: Draft, length: Array, causal_blocks: bool) -> tuple[Rows, Bool[Array, "rows rows"]]:
        """The transformer's input for one request with `length` tokens cached, and which rows each row sees."""
        (nodes, slots), lineage = self, draft.lineage()
        depths = lineage.sum(-1, dtype=jnp.int32) - 1
        rows = Rows(draft.tokens[nodes], length + depths[nodes] + slots - CLEAN, slots)

        is_mask = slots != CLEAN
        on_path = lineage[nodes][:, nodes] & self.holds_node(len(draft.tokens))
        in_block = (nodes[:, None] == nodes) & is_mask[:, None] & is_mask
        if causal_blocks:
            in_block &= slots[:, None] >= slots
        return rows, on_path | in_block


class Method(abc.ABC):
    """Subclass it with the three attributes and `layout`. It is compiled into the step, so it must be hashable.

    Attributes:
        budgets: The row counts that a pass may have, rising.
        nodes: The size of a draft.
        block_size: Mask slots are below this. With 0, a pass has no masks.
    """

    budgets: tuple[int, ...]
    nodes: int
    block_size: int
    wants_chain: ClassVar[bool] = False  # a draft without branches

    @abc.abstractmethod
    def layout(self, draft: Draft, rows: int) -> Layout:
        """For one request, in a pass of more than one row."""

    def next_rows(self, state: State) -> Int[Array, ""]:
        return jnp.int32(self.budgets[-1])

    def scores(self, logits: Float[Array, "rows vocab"], layout: Layout, node: Array, beta: Array) -> Array:
        """The logits that choose the token after a node. Any but its own change the output."""
        return logits[node]

    def account(self, state: State, committed: Int[Array, " batch"], rows: int) -> tuple[Array | int, Array]:
        """The rows to log for each request in a pass that started from `state`, and the credit after it."""
        return rows, state.credit

    @property
    def verifies_first_mask(self) -> bool:
        """If so, a draft is used only where its block's first mask gave the anchor."""
        return False


@dataclass(frozen=True)
class Plain(Method):
    """`ar`: one row, and one token, a pass."""

    budgets: tuple[int, ...] = (1,)
    nodes: int = 1
    block_size: int = 0

    def layout(self, draft: Draft, rows: int) -> Layout:
        return Layout.grid(1, range(0))


class Grid(Method):
    """A chain of K nodes, with a block of K masks on each: the Anchor note's `anchor_bss`."""

    wants_chain, first_slot = True, 0

    def __init__(self, block_size: int) -> None:
        self.nodes = self.block_size = block_size
        self.budgets = (block_size * (1 + block_size - self.first_slot),)

    def __hash__(self) -> int:
        return hash((type(self), self.block_size))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def layout(self, draft: Draft, rows: int) -> Layout:
        slots = range(self.first_slot, self.block_size)
        return Layout.grid(rows // (1 + len(slots)), slots)


class LightWork(Grid):
    """`anchor_lw`: without each block's first mask, whose output the anchor replaces anyway."""

    first_slot = 1


class Tidar(Grid):
    """`tidar`: a token may come from a mix of the causal logits and the first mask's."""

    def scores(self, logits: Float[Array, "rows vocab"], layout: Layout, node: Array, beta: Array) -> Array:
        return beta * logits[node] + (1 - beta) * logits[layout.block_rows(node, 1)[0][0]]


class Unanchored(Grid):
    """`unanchored`: where the first mask was wrong, a pass with a single block recovers."""

    verifies_first_mask = True

    def __init__(self, block_size: int) -> None:
        super().__init__(block_size)
        self.budgets = 1 + block_size, *self.budgets

    def next_rows(self, state: State) -> Int[Array, ""]:
        return jnp.where(_nothing_drafted(state), self.budgets[0], self.budgets[1])

    def account(self, state: State, committed: Int[Array, " batch"], rows: int) -> tuple[Array | int, Array]:
        """A recovery pass may ride in the wider pass that another request of the batch needs."""
        return jnp.where(state.draft.anchor_only, self.budgets[0], rows), state.credit


@dataclass(frozen=True)
class Adaptive(Method):
    """`adaptive`: spends its rows where the draft's probabilities say they pay, and decodes plainly while none do.

    Attributes:
        budgets: Empty until `adaptive.py` has timed them.
        first_slot: 1 where the drafter was trained without each block's first mask.
        causal_blocks: A causal block can be cut short anywhere. Any other comes whole.
    """

    budgets: tuple[int, ...]
    block_size: int = 0
    first_slot: int = 0
    causal_blocks: bool = True
    mask_gain: float = _MASK_GAIN

    @property
    def nodes(self) -> int:  # type: ignore[override]
        return self.budgets[-1]

    @property
    def fewest_rows(self) -> int:
        """For a pass that drafts."""
        return 2 if self.causal_blocks else 2 + self.block_size

    def layout(self, draft: Draft, rows: int) -> Layout:
        """Try each split of the rows between the likeliest nodes and masks, and keep the most promising.

        A node is worth its chance of being accepted. A mask is worth the chance that verification stops at its
        node, times what it would then add to the next pass.
        """
        slots = range(self.first_slot, self.block_size)
        piece = 1 if self.causal_blocks else len(slots)
        if not slots or rows <= piece:
            return Layout.grid(rows, range(0))
        gains = jnp.array([self.mask_gain * _GAIN_DECAY ** (slot - 1) if slot else 0 for slot in slots])
        gains = jax.lax.cummax(gains, reverse=True) if self.causal_blocks else gains.sum(keepdims=True)
        index, piece_counts = jnp.arange(rows), jnp.arange((rows - 1) // piece + 1)

        included = index < rows - piece * piece_counts[:, None]  # [split, node]
        probs = jnp.where(included, draft.probs[:rows], 0)
        is_child = (draft.parents[:rows, None] == index) & (index[:, None] > 0)
        stopping = jnp.maximum(probs - (probs[:, :, None] * is_child).sum(1), 0)
        worth = jnp.where(included[..., None], stopping[..., None] * gains, -jnp.inf).reshape(len(probs), -1)
        best_worth, best_pieces = jax.lax.top_k(worth, len(piece_counts) - 1)
        bought = jnp.arange(len(piece_counts) - 1) < piece_counts[:, None]
        split = (probs.sum(-1) + jnp.where(bought, best_worth, 0).sum(-1)).argmax()

        nodes = included[split].sum()
        rank, within = jnp.divmod(jnp.maximum(index - nodes, 0), piece)
        node, slot = jnp.divmod(best_pieces[split, rank], len(gains))
        is_clean = index < nodes
        return Layout(jnp.where(is_clean, index, node), jnp.where(is_clean, CLEAN, slots.start + slot + within))

    def next_rows(self, state: State) -> Int[Array, ""]:
        drafts = state.credit > jnp.where(_nothing_drafted(state), _CREDIT_TO_RESUME, 0)
        return jnp.where(drafts, self.budgets[-1], self.budgets[0])

    def account(self, state: State, committed: Int[Array, " batch"], rows: int) -> tuple[Array | int, Array]:
        """A drafting pass earns its tokens and pays its price. A plain pass saves a little towards another try."""
        tokens = jnp.where(state.running, committed, 0).sum() / jnp.maximum(state.running.sum(), 1)
        earned = _SAVED_PER_PLAIN_PASS if rows == 1 else tokens - state.price
        return rows, jnp.minimum(state.credit + earned * state.running.any(), _MOST_CREDIT)


_GRIDS = {"tidar": Tidar, "anchor_bss": Grid, "anchor_lw": LightWork, "unanchored": Unanchored}


def named_method(config: GenerationConfig, masks: DrafterConfig | None, drafts_without_masks: bool) -> Method:
    """What `config.method` names, for a model with these masks."""
    name = config.method or ("adaptive" if masks or config.rows or drafts_without_masks else "ar")
    budgets = (config.rows,) if config.rows else ()
    if name == "ar":
        return Plain()
    if name == "adaptive" and drafts_without_masks:
        return Adaptive(budgets)
    if masks is None:
        raise InputError(f"the method {name} needs a drafter with masks, and this model has none: train one")
    size = config.block_size or masks.block_size
    require_range("for this drafter, block_size", size, 2, masks.block_size)
    if name in _GRIDS:
        return _GRIDS[name](size)
    gain = _MASK_GAIN_BESIDE_HEAD if masks.head_width and masks.head_vocab and not config.plain_drafts else _MASK_GAIN
    return Adaptive(budgets, size, int(masks.drop_first > 0), masks.block_attention == "causal", gain)


def fixed_rows(masks: DrafterConfig | None) -> int:
    """For judging a drafter on any device. `adaptive`'s own choices follow the clock, and would hide its progress."""
    return max(8, 2 + masks.block_size if masks and masks.block_attention != "causal" else 0)


def _nothing_drafted(state: State) -> Bool[Array, ""]:
    return (state.draft.anchor_only | ~state.running).all()
