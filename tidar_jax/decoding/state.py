"""The state that one decode step hands to the next, with its KV cache, and the settings that are compiled in."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.model.transformer import Transformer
from tidar_jax.ops.attention import KeysValues
from tidar_jax.ops.device import Execution, require_memory
from tidar_jax.ops.sharding import by_heads


class Cache(struct.PyTreeNode):
    """`length` is the acceptance pointer: what lies beyond it is never read."""

    layers: tuple[KeysValues, ...]
    length: Int[Array, " batch"]
    execution: Execution = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, model: Transformer, batch: int, capacity: int) -> Self:
        dtype = model.execution.activation_dtype
        layers = tuple(
            KeysValues(_zeros(shape, dtype), _zeros(shape, dtype)) for shape in _shapes(model, batch, capacity)
        )
        return cls(layers, jax.device_put(np.zeros(batch, np.int32)), model.execution)

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]

    @property
    def nbytes(self) -> int:
        return sum(2 * layer.keys.nbytes for layer in self.layers)

    def resized(self, capacity: int) -> Self:
        padding = (0, 0), (0, 0), (0, max(capacity - self.capacity, 0)), (0, 0)
        return self.replace(layers=jax.tree.map(lambda x: jnp.pad(x[:, :, :capacity], padding), self.layers))

    def append(
        self,
        new: tuple[KeysValues, ...],
        rows: Int[Array, "batch path"],
        count: Int[Array, " batch"],
        after: Float[Array, "batch *rest"] | None = None,
    ) -> Self:
        """Keep the first `count` of a pass's `rows`, in that order. `after` is the pass's output, if that is used."""
        alike, length, layers = dict[tuple[int, ...], list[int]](), self.length, dict[int, KeysValues]()
        for index, layer in enumerate(self.layers):
            alike.setdefault(layer.keys.shape, []).append(index)
        if len(alike) > 1 or not self.execution.is_exact:  # our kernels write all layers in one call
            # XLA writes in place only if it can prove that attention has finished reading. This zero, which it
            # cannot fold away, makes every write wait for the last layer.
            last = new[-1].keys if after is None else after
            length += last[:, *[0] * (last.ndim - 1)] * 0 > 0
        for indices in alike.values():
            old, fresh = (tuple(each[index] for index in indices) for each in (self.layers, new))
            layers.update(zip(indices, self.execution.ops.append(old, fresh, rows, length, count), strict=True))
        written = tuple(layers[index] for index in range(len(layers)))
        return self.replace(layers=jax.tree.map(by_heads, written), length=self.length + count)


def require_room(model: Transformer, batch: int, capacity: int, rows: int, settings: str) -> None:
    """For a cache, which a mesh splits, and the logits of a pass. `settings` are those that a user could lower."""
    numbers, dtype = 2 * sum(map(math.prod, _shapes(model, batch, capacity))), model.execution.activation_dtype
    cache = numbers * jnp.dtype(dtype).itemsize // max(jax.sharding.get_abstract_mesh().size, 1)
    job = f"a cache with room for {batch} x {capacity:,} tokens"
    require_memory(cache + 4 * batch * rows * model.config.vocab_size, job, settings)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(shape: tuple[int, ...], dtype: str) -> Array:
    return by_heads(jnp.zeros(shape, dtype))


def _shapes(model: Transformer, batch: int, capacity: int) -> list[tuple[int, ...]]:
    return [(batch, layer.kv_heads, capacity, layer.head_dim) for layer in model.config.cached_layers]


_OPENING_CREDIT = 2.0  # in plain passes: a few misses, and little to lose on a short answer


@dataclass(frozen=True)
class DecodeConfig:
    """Everything about decoding that is fixed at compile time.

    Attributes:
        vocab_size: The tokenizer's. A model may have spare rows beyond it, which are never emitted.
        method: A `Method`, which lays out each pass.
        drafter: A `Drafter`, which proposes each tree, or None where nothing is drafted.
        top_logprobs: The most that a request may ask for. With None, no log-probabilities are computed at all.
    """

    model: Transformer
    vocab_size: int
    eos_ids: tuple[int, ...]
    method: Any
    drafter: Any
    top_logprobs: int | None = None

    @property
    def budgets(self) -> tuple[int, ...]:
        return self.method.budgets

    @property
    def causal_blocks(self) -> bool:
        return self.model.drafter is not None and self.model.drafter.block_attention == "causal"

    def compiled_with(self, rows: int) -> tuple[int, ...]:
        """The budgets that share a program with `rows`. On the CPU kernels each has its own, for the host to time."""
        return (rows,) if self.model.execution.on_cpu_kernels else self.budgets


class Status(enum.IntEnum):
    IDLE = 0
    RUNNING = 1
    SAW_EOS = 2
    AT_LIMIT = 3
    NOT_FINITE = 4


class Draft(NamedTuple):
    """A tree of guesses at the next tokens. Node 0 is the anchor, and parents come before their children.

    Attributes:
        tokens: The anchor, also called the bonus token, is already certain. The others are verified.
        parents: Each node's parent. The anchor is its own.
        probs: The drafter's estimate of the chance that a node is accepted, with all its ancestors.
        anchor_only: No other node may be used: nothing was drafted, or `unanchored`'s first mask was wrong.
    """

    tokens: Int[Array, "*batch nodes"]
    parents: Int[Array, "*batch nodes"]
    probs: Float[Array, "*batch nodes"]
    anchor_only: Bool[Array, " *batch"]

    @classmethod
    def chain(cls, tokens: Int[Array, " nodes"], probs: Float[Array, " nodes"]) -> Self:
        """A tree without branches, from the anchor on."""
        return cls(tokens, jnp.maximum(jnp.arange(len(tokens)) - 1, 0), probs, jnp.array(False))

    @classmethod
    def of_anchor(cls, anchor: Int[Array, ""], nodes: int) -> Self:
        empty = cls.chain(jnp.full(nodes, anchor, jnp.int32), jnp.float32(jnp.arange(nodes) == 0))
        return empty._replace(anchor_only=jnp.array(True))

    def lineage(self) -> Bool[Array, "nodes nodes"]:
        """Whether node j is node i or one of its ancestors, by doubling the distance looked back."""
        lineage, parents = jnp.eye(len(self.parents), dtype=bool), self.parents
        for _ in range((len(parents) - 1).bit_length()):
            lineage, parents = lineage | lineage[parents], parents[parents]
        return lineage


class Sampling(NamedTuple):
    """A request's settings, as in GenerationConfig. They are data, so that changing them compiles nothing."""

    temperature: Float[Array, " *batch"]
    top_k: Float[Array, " *batch"]
    top_p: Float[Array, " *batch"]
    min_p: Float[Array, " *batch"]
    repetition_penalty: Float[Array, " *batch"]
    beta: Float[Array, " *batch"]
    logprobs: Float[Array, " *batch"]

    @classmethod
    def create(cls, config: GenerationConfig) -> Self:
        return cls(*(np.float32(getattr(config, name)) for name in cls._fields))  # type: ignore[arg-type]


class History(NamedTuple):
    """A request.

    Attributes:
        tokens: Its prompt and output. The first `cache.length` are committed, and the anchor follows.
        seen: Which tokens it holds, for the repetition penalty.
        limit: On prompt and output together.
    """

    tokens: Int[Array, "*batch capacity"]
    seen: Bool[Array, "*batch vocab"]
    prompt_length: Int[Array, " *batch"]
    limit: Int[Array, " *batch"]
    seed: UInt32[Array, "*batch 2"]
    status: Int[Array, " *batch"]
    sampling: Sampling


class Logprobs(NamedTuple):
    """Of a token, under the model and under the distribution that it was sampled from, and the model's best tokens."""

    raw: Float[Array, " *tokens"]
    sampled: Float[Array, " *tokens"]
    top_tokens: Int[Array, "*tokens top"]
    top: Float[Array, "*tokens top"]

    @classmethod
    def of(cls, logits: Float[Array, " vocab"], token: Array, top_tokens: Array, sampled: Array | float) -> Self:
        peak = logits.max()
        log_total = jnp.log(jnp.exp(logits - peak).sum())
        raw, top = ((logits[each] - peak) - log_total for each in (token, top_tokens))
        return cls(raw, jnp.float32(sampled), top_tokens, top)

    @classmethod
    def zeros(cls, shape: tuple[int, ...], top: int) -> Self:
        kinds = (shape, "float32"), (shape, "float32"), ((*shape, top), "int32"), ((*shape, top), "float32")
        return cls(*(jax.device_put(np.zeros(*kind)) for kind in kinds))


class PassLog(NamedTuple):
    """Tokens committed and rows spent in each of the `forwards` passes after prefill."""

    forwards: Int[Array, " *batch"]
    tokens: Int[Array, "*batch capacity"]
    rows: Int[Array, "*batch capacity"]


class State(struct.PyTreeNode):
    """A batch of slots, each of which holds a request or is idle.

    Attributes:
        cache: An idle batch of one has none. It takes over the one that its prompt was read into.
        draft: What the next pass verifies.
        memory: The drafter's, if it has any.
        logprobs: By position, as `history.tokens` is, if the decoder computes any.
        price: For `adaptive`, what a drafting pass costs, in plain passes.
        credit: For `adaptive`, how many plain passes drafting may still lose before it falls back to them.
    """

    decoder: DecodeConfig = struct.field(pytree_node=False)
    cache: Cache
    history: History
    draft: Draft
    memory: Any
    log: PassLog
    logprobs: Logprobs | None
    price: Float[Array, ""]
    credit: Float[Array, ""]

    @classmethod
    def idle(cls, decoder: DecodeConfig, batch: int, capacity: int) -> Self:
        def zeros(*shape: int, dtype: str = "int32") -> Array:
            return jax.device_put(np.zeros((batch, *shape), dtype))  # jnp.zeros would compile a program for each shape

        nodes, seen = decoder.method.nodes, zeros(decoder.vocab_size, dtype="bool")
        sampling = Sampling(*(jax.device_put(np.full(batch, x)) for x in Sampling.create(GenerationConfig())))
        top = decoder.top_logprobs
        return cls(
            decoder=decoder,
            cache=Cache.empty(decoder.model, batch, capacity) if batch > 1 else None,  # type: ignore[arg-type]
            history=History(zeros(capacity), seen, zeros(), zeros(), zeros(2, dtype="uint32"), zeros(), sampling),
            draft=Draft(zeros(nodes), zeros(nodes), zeros(nodes, dtype="float32"), zeros(dtype="bool")),
            memory=jax.device_put(decoder.drafter and decoder.drafter.empty_memory(decoder.vocab_size)),
            log=PassLog(zeros(), zeros(capacity), zeros(capacity)),
            logprobs=None if top is None else Logprobs.zeros((batch, capacity), top),
            price=jax.device_put(np.float32(1)),
            credit=jax.device_put(np.float32(_OPENING_CREDIT)),
        )

    @property
    def running(self) -> Bool[Array, " batch"]:
        return self.history.status == Status.RUNNING

    @property
    def capacity(self) -> int:
        return self.history.tokens.shape[1]

    def with_status(self, status: Int[np.ndarray, " batch"]) -> Self:
        placed = jax.device_put(status.astype(np.int32))
        return self.replace(history=self.history._replace(status=placed))

    def with_cache(self) -> Self:
        """For running passes without admitting a prompt."""
        return self.replace(cache=self.cache or Cache.empty(self.decoder.model, 1, self.capacity))

    def output(self, slot: int) -> list[int]:
        """The tokens that a slot's request has generated so far."""
        tokens, starts, ends = jax.device_get((self.history.tokens, self.history.prompt_length, self.cache.length))
        return tokens[slot, starts[slot] : ends[slot]].tolist()
