"""The state that one decode step hands to the next."""

import enum
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from tidar_jax.decoding.decoder import Decoder
from tidar_jax.decoding.sampling import Sampling
from tidar_jax.model.cache import Cache

_OPENING_CREDIT = 2.0  # in plain passes: a few misses, and little to lose on a short answer


class Status(enum.IntEnum):
    IDLE = 0
    RUNNING = 1
    SAW_EOS = 2
    AT_LIMIT = 3
    NOT_FINITE = 4


class Draft(NamedTuple):
    """A tree of guesses at the next tokens. Node 0 is the anchor, and parents come before their children.

    `reach` is the drafter's estimate of the chance that a node is accepted. Where `anchor_only`, no other node
    may be used: nothing was drafted, or, for `unanchored`, the block's first mask was wrong.
    """

    tokens: Int[Array, "*batch nodes"]
    parents: Int[Array, "*batch nodes"]
    reach: Float[Array, "*batch nodes"]
    anchor_only: Bool[Array, " *batch"]

    @classmethod
    def of_anchor(cls, anchor: Int[Array, ""], nodes: int) -> Self:
        index = jnp.arange(nodes)
        reach = (index == 0).astype(jnp.float32)
        return cls(jnp.full(nodes, anchor, jnp.int32), jnp.maximum(index - 1, 0), reach, jnp.array(True))


class History(NamedTuple):
    """A request's prompt and output. The first `cache.length` tokens are committed, and the anchor follows."""

    tokens: Int[Array, "*batch capacity"]
    seen: Bool[Array, "*batch vocab"]
    prompt_length: Int[Array, " *batch"]
    limit: Int[Array, " *batch"]
    seed: UInt32[Array, "*batch 2"]
    status: Int[Array, " *batch"]


class PassLog(NamedTuple):
    """Tokens committed and rows spent in each of the `forwards` passes after prefill."""

    forwards: Int[Array, " *batch"]
    tokens: Int[Array, "*batch capacity"]
    rows: Int[Array, "*batch capacity"]


class State(struct.PyTreeNode):
    """`price` and `credit` are for `adaptive`, in plain passes: what drafting costs, and how much it may still lose.

    An idle batch of one has no cache. It takes the one that its prompt was read into.
    """

    decoder: Decoder = struct.field(pytree_node=False)
    sampling: Sampling
    cache: Cache
    history: History
    draft: Draft
    log: PassLog
    price: Float[Array, ""]
    credit: Float[Array, ""]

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

    def with_price(self, price: float) -> Self:
        return self.replace(price=jax.device_put(np.float32(price)))

    def output(self, row: int) -> list[int]:
        """The tokens that a row of the batch has generated so far."""
        tokens, starts, ends = jax.device_get((self.history.tokens, self.history.prompt_length, self.cache.length))
        return tokens[row, starts[row] : ends[row]].tolist()


def idle_state(decoder: Decoder, sampling: Sampling, batch: int, capacity: int) -> State:
    def zeros(*shape: int, dtype: str = "int32") -> Array:
        return jax.device_put(np.zeros((batch, *shape), dtype))  # jnp.zeros would compile a program for each shape

    nodes, seen = decoder.nodes, zeros(decoder.vocab_size, dtype="bool")
    return State(
        decoder=decoder,
        sampling=sampling,
        cache=Cache.empty(decoder.model, batch, capacity) if batch > 1 else None,  # type: ignore[arg-type]
        history=History(zeros(capacity), seen, zeros(), zeros(), seed=zeros(2, dtype="uint32"), status=zeros()),
        draft=Draft(zeros(nodes), zeros(nodes), zeros(nodes, dtype="float32"), zeros(dtype="bool")),
        log=PassLog(zeros(), zeros(capacity), zeros(capacity)),
        price=jax.device_put(np.float32(1)),
        credit=jax.device_put(np.float32(_OPENING_CREDIT)),
    )
