"""The functional core: the one `step` that every method shares, its loop on the device, and prefill."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.errors import require
from tidar_jax.decoding.drafters import Block, DraftContext, well_formed
from tidar_jax.decoding.methods import Layout
from tidar_jax.decoding.requests import Request, make_requests
from tidar_jax.decoding.state import Cache, DecodeConfig, Draft, History, PassLog, Sampling, State, Status, require_room
from tidar_jax.decoding.verification import InUse, Sampler, Verified, verify
from tidar_jax.model.draft_head import NO_TOKEN
from tidar_jax.model.transformer import CLEAN, Rows, Transformer
from tidar_jax.model.weights import Params
from tidar_jax.ops.attention import RECENT, TreeMask
from tidar_jax.text.tokenizer import shared_length

_Carry = tuple[State, Array, Array]  # with the passes done, and the rows wanted next
_WORTH_KEEPING = 32  # tokens. Fewer are read again in one pass
_COPIED_AT_ONCE = 256  # positions, which divides every capacity


@partial(jax.jit, static_argnames="rows", donate_argnames="state")
def step(params: Params, state: State, rows: int | None = None) -> State:
    """One forward pass: verify the draft, commit what holds, and draft again. `state` is donated.

    `rows` is one of `state.decoder.budgets`. The default, the largest, is right for any state.
    """
    decoder, cache = state.decoder, state.cache
    model, method, rows = decoder.model, decoder.method, rows or decoder.budgets[-1]
    in_use = InUse.of(state.history.sampling, state.running)

    def lay_out(draft: Draft, length: Array) -> tuple[Layout, Rows, Array]:
        nodes, slots = method.layout(draft, rows) if rows > 1 else Layout.grid(1, range(0))
        is_anchor = jnp.arange(rows) == 0
        slots = jnp.where(is_anchor, CLEAN, slots.clip(CLEAN, method.block_size - 1))
        layout = Layout(jnp.where(is_anchor, 0, nodes.clip(0, method.nodes - 1)), slots)
        return layout, *layout.unfold(draft, length, decoder.causal_blocks)

    layout, inputs, visible = _each_request(lay_out, state.draft, cache.length)
    if rows == 1 or not method.block_size:
        inputs = inputs._replace(slots=None)  # no masks, so no LoRA to compute
    mask = TreeMask(cache.length, visible, is_shallow=2 * method.block_size <= RECENT)
    hidden, new = model.forward(params, inputs, mask, cache.layers)
    logits = model.logits(params, hidden)

    verified = _each_request(partial(verify, decoder, in_use), state.history, cache.length, state.draft, layout, logits)
    cache = cache.append(new, verified.path, verified.count, after=hidden)
    memory = state.memory
    if rows > 1 and memory is not None:
        tokens = jnp.where((layout.slots == CLEAN) & state.running[:, None], inputs.tokens, NO_TOKEN).ravel()
        known = logits.reshape(len(tokens), -1)[:, : decoder.vocab_size]
        memory = decoder.drafter.remember(memory, tokens, known, model.execution)

    def draft_again(verified: Verified, length: Array, layout: Layout, hidden: Array, logits: Array) -> Draft:
        history, last = verified.history, verified.path[verified.count - 1]
        if rows == 1:
            return Draft.of_anchor(history.tokens[length], method.nodes)
        logits = logits[:, : decoder.vocab_size]
        block = Block(hidden, logits, *layout.block_rows(last, method.block_size))
        sampler = Sampler(history.sampling, history.seed, in_use, model.execution)
        context = DraftContext(
            model, params, history.tokens, length, history.seen, method.nodes, last, block, sampler, memory
        )
        draft = well_formed(decoder.drafter.propose(context), context)
        if method.verifies_first_mask:
            return draft._replace(
                anchor_only=sampler.choose(logits[block.rows[0]], history.seen, length) != draft.tokens[0]
            )
        return draft

    draft = _each_request(draft_again, verified, cache.length, layout, hidden, logits)
    spent, credit = method.account(state, verified.count, rows)
    log = _logged(state, verified.count, spent)
    logprobs = jax.tree.map(
        partial(_written, state.cache.length + 1, verified.count), state.logprobs, verified.logprobs
    )
    return state.replace(
        cache=cache, history=verified.history, draft=draft, memory=memory, log=log, logprobs=logprobs, credit=credit
    )


@partial(jax.jit, static_argnames="budgets", donate_argnames="state")
def advance(
    params: Params, state: State, passes: ArrayLike, rows: ArrayLike, budgets: tuple[int, ...]
) -> tuple[State, Int[Array, ""], Int[Array, ""]]:
    """From one to `passes` steps, the first with `rows`, until a request ends or wants a budget outside `budgets`.

    Also returns how many passes it made, and the budget that the next pass wants.
    """
    running = state.running

    def goes_on(among: tuple[int, ...], carry: _Carry) -> Array:
        state, done, wanted = carry
        same_work = running.any() & (state.running == running).all()
        return (wanted == jnp.array(among)).any() & ((done == 0) | ((done < passes) & same_work))

    def one_pass(rows: int, carry: _Carry) -> _Carry:
        state = step(params, carry[0], rows)
        return state, carry[1] + 1, state.decoder.method.next_rows(state)

    def each_budget(carry: _Carry) -> _Carry:
        for rows in budgets:  # loops and not branches, since XLA updates a loop's cache in place
            carry = jax.lax.while_loop(partial(goes_on, (rows,)), partial(one_pass, rows), carry)
        return carry

    return jax.lax.while_loop(partial(goes_on, budgets), each_budget, (state, jnp.int32(0), jnp.int32(rows)))


class PrefixCache:
    """Chunked prefill. Prompts are read one at a time, so none is padded, and what two share is read once.

    It holds the cache of the last text, and up to `max_bytes` of earlier ones, of which the least recently used go.
    """

    def __init__(self, params: Params, model: Transformer, max_bytes: int = 0) -> None:
        is_causal = model.drafter is None or model.drafter.clean_attention == "causal"
        require(is_causal, "a Block Diffusion model has no causal output; decode it with a rule, as in tidar eval")
        self.params, self.model, self.max_bytes = params, model, max_bytes
        self.reused_tokens = 0  # of the last prompt
        self._cache: Cache | None = None
        self._tokens: list[int] = []
        self._earlier: list[tuple[list[int], Cache]] = []

    @property
    def nbytes(self) -> int:
        """Of the earlier texts."""
        return sum(cache.nbytes for _, cache in self._earlier)

    def for_weights(self, params: Params, model: Transformer) -> "PrefixCache":
        """Itself, emptied if it was filled by other weights."""
        if params is not self.params or model != self.model:
            PrefixCache.__init__(self, params, model, self.max_bytes)
        return self

    def read(self, tokens: list[int], capacity: int) -> Cache:
        """A cache that holds `tokens`. It lasts until the next call."""
        self._take_closest(tokens, capacity)
        start = self.reused_tokens = shared_length(tokens, self._tokens)
        return self._read(tokens, start, capacity, chunk_for(self.model, len(tokens) - start, capacity))

    def _take_closest(self, tokens: list[int], capacity: int) -> None:
        """Go on from the text that shares the most with `tokens`, or from a copy if much of it would be lost."""
        if not (texts := [*self._earlier, *([(self._tokens, self._cache)] if self._cache else [])]):
            return
        shares = [shared_length(tokens, text) for text, _ in texts]
        index = max(reversed(range(len(texts))), key=shares.__getitem__)
        (text, cache), shared = texts.pop(index), shares[index]
        self._tokens, self._cache, self._earlier = [], None, []  # in case of an interrupt, since caches are donated
        if len(text) - shared >= _WORTH_KEEPING and cache.nbytes <= self.max_bytes:
            texts.append((text, cache))
            is_full = sum(each.nbytes for _, each in texts) > self.max_bytes
            self._cache = texts.pop(0)[1] if is_full else None  # the oldest's memory is quicker to fill than new memory
            text, cache = text[:shared], _with_start_of(self.take(capacity), cache, shared)
        self._tokens, self._cache, self._earlier = text, cache, texts
        while self.nbytes > self.max_bytes:
            del self._earlier[0]

    def warm_up(self, capacity: int, chunk: int) -> None:
        """Read one more token, to no end but having run that program."""
        kept = self._tokens[: capacity - 1]
        self._read([*kept, 0], len(kept), capacity, chunk)

    def reserve(self, capacity: int) -> None:
        """Take all of `max_bytes` now, since new memory is slow to fill."""
        last = self.cache(capacity)
        while self.nbytes + last.nbytes <= self.max_bytes:
            self._earlier.insert(0, ([], _with_start_of(Cache.empty(self.model, 1, capacity), last, 0)))

    def keep(self, cache: Cache | None, tokens: list[int]) -> None:
        """Take over a cache that holds `tokens`, such as a conversation up to the end of its last answer."""
        self._cache, self._tokens = cache, tokens

    def take(self, capacity: int) -> Cache:
        """The last text's cache, which this then no longer holds."""
        cache = self.cache(capacity)
        self.keep(None, [])
        return cache

    def cache(self, capacity: int) -> Cache:
        if self._cache is None:
            self._cache = Cache.empty(self.model, 1, capacity)
        elif self._cache.capacity != capacity:
            self.keep(self._cache.resized(capacity), self._tokens[:capacity])
        return self._cache

    def _read(self, tokens: list[int], start: int, capacity: int, chunk: int) -> Cache:
        cache = self.take(capacity)  # it is donated, so an interrupt must not leave it here
        cache = read_tokens(self.params, self.model, cache, padded(tokens, capacity), start, len(tokens), chunk)
        self.keep(cache, tokens)
        return cache


def capacity_for(model: Transformer, tokens: int, batch: int = 1) -> int:
    """The cache's length bucket: a power of two, roomy where memory allows, so that few are compiled."""
    bucket = max(1 << (tokens - 1).bit_length(), 1024 if batch <= 8 else 256)
    return min(bucket, -(-model.config.context // 256) * 256)


def chunk_for(model: Transformer, tokens: int, capacity: int) -> int:
    """Rows a pass, for reading this many. A CPU is at full speed with few rows, and pays for each padded one."""
    if model.execution.on_accelerator:
        return min(capacity // 4, 1024)  # one program for each cache
    return 32 if tokens <= 256 else 128


def padded(tokens: Sequence[int], capacity: int) -> Int[np.ndarray, " capacity"]:
    return np.pad(np.array(tokens, np.int32), (0, capacity - len(tokens)))


def read_chunk(
    params: Params, model: Transformer, cache: Cache, tokens: Int[Array, "*batch capacity"], stop: ArrayLike, chunk: int
) -> tuple[Cache, Float[Array, "*batch chunk width"]]:
    """Cache each request's next `chunk` tokens, but none from `stop` on."""
    model, batch = model.clone(execution=model.execution.for_prefill()), len(cache.length)
    rows = jnp.tile(jnp.arange(chunk), (batch, 1))
    positions = cache.length[:, None] + rows
    mask = TreeMask(cache.length, jnp.tile(jnp.tri(chunk, dtype=bool), (batch, 1, 1)))
    inputs = Rows(jnp.take_along_axis(tokens.reshape(batch, -1), positions, 1, mode="clip"), positions)
    hidden, new = model.forward(params, inputs, mask, cache.layers)
    return cache.append(new, rows, jnp.minimum(chunk, stop - cache.length)), hidden.reshape(
        *tokens.shape[:-1], chunk, -1
    )


@partial(jax.jit, static_argnames=("model", "chunk"), donate_argnames="cache")
def read_tokens(
    params: Params, model: Transformer, cache: Cache, tokens: Array, start: int, stop: ArrayLike, chunk: int
) -> Cache:
    return jax.lax.while_loop(
        lambda cache: (cache.length < stop).any(),
        lambda cache: read_chunk(params, model, cache, tokens, stop, chunk)[0],
        cache.replace(length=jnp.full_like(cache.length, start)),
    )


def prefill(
    params: Params,
    decoder: DecodeConfig,
    prompts: Sequence[Sequence[int]],
    config: GenerationConfig | None = None,
    seeds: Sequence[int | None] | None = None,
) -> State:
    """The state with each prompt cached and a first draft made. No output is committed yet."""
    requests = make_requests(decoder.model.config, prompts, config or GenerationConfig(), seeds)
    state = state_for(decoder, len(requests), max(request.limit for request in requests))
    prefix = PrefixCache(params, decoder.model)
    for slot, request in enumerate(requests):
        state = admit(state, slot, request, prefix)
    return step(params, state)


def state_for(decoder: DecodeConfig, batch: int, longest: int) -> State:
    """An idle state with room for requests of up to `longest` tokens."""
    return State.idle(decoder, batch, capacity_with_room(decoder, [batch], longest))


def capacity_with_room(decoder: DecodeConfig, batches: Sequence[int], longest: int) -> int:
    """Refuses batches whose caches would not fit, beside the one that reads prompts."""
    capacity, slots = capacity_for(decoder.model, longest, max(batches)), sum(batches) + (max(batches) > 1)
    require_room(decoder.model, slots, capacity, decoder.budgets[-1], "batch_size or max_new_tokens")
    return capacity


def admit(state: State, slot: int, request: Request, prefix: PrefixCache) -> State:
    """Put a request in `slot`, with all cached but its last token, the anchor, whose pass finishes the prefill."""
    cache = prefix.read(request.prompt[:-1], state.capacity)
    if state.cache:
        return put_request(state, slot, request, cache)
    return put_request(state, slot, request, None).replace(cache=prefix.take(state.capacity))


def put_request(state: State, slot: int, request: Request, cache: Cache | None) -> State:
    seen = np.zeros(state.decoder.vocab_size, bool)
    seen[request.prompt] = True
    seed, sampling = np.array(divmod(request.seed, 2**32), np.uint32), Sampling.create(request.config)
    length, limit, status = np.array([len(request.prompt), request.limit, Status.RUNNING], np.int32)
    history = History(padded(request.prompt, state.capacity), seen, length, limit, seed, status, sampling)  # type: ignore[arg-type]
    return _place(state, slot, cache, history)


@partial(jax.jit, donate_argnames="state")
def _place(state: State, slot: int, cache: Cache | None, history: History) -> State:
    log = PassLog(jnp.int32(0), jnp.zeros_like(history.tokens), jnp.zeros_like(history.tokens))
    state = _with_slot(state, slot, history.prompt_length - 1, history=history, log=log)
    return state.replace(cache=_copied(state.cache, slot, cache, 0)) if cache else state


@partial(jax.jit, donate_argnames="state")
def move_request(state: State, slot: int, source: State, source_slot: int) -> State:
    """From a batch of another size. Its draft stays behind."""
    fields = {
        name: jax.tree.map(lambda x: x[source_slot], getattr(source, name)) for name in ("history", "log", "logprobs")
    }
    state = _with_slot(state, slot, source.cache.length[source_slot], **fields)
    return state.replace(cache=_copied(state.cache, slot, source.cache, source_slot))


def _with_slot(state: State, slot: int, length: Array, **fields: Any) -> State:
    fields["draft"] = Draft.of_anchor(fields["history"].tokens[length], state.decoder.method.nodes)
    old = {name: getattr(state, name) for name in fields}
    return state.replace(
        **jax.tree.map(lambda x, one: jax.lax.dynamic_update_index_in_dim(x, one, slot, 0), old, fields)
    )


@partial(jax.jit, donate_argnames="cache")
def _with_start_of(cache: Cache, source: Cache, length: int) -> Cache:
    return _copied(cache, 0, source.replace(length=jnp.full(1, length, jnp.int32)), 0)


def _copied(cache: Cache, slot: int, source: Cache, source_slot: int) -> Cache:
    """`cache`, with the live part of one of `source`'s slots."""
    length = source.length[source_slot]

    @jax.jit  # traced once for all layers
    def copy(start: Array, target: Array, array: Array) -> Array:
        _, heads, _, head_dim = array.shape
        piece = jax.lax.dynamic_slice(array, (source_slot, 0, start, 0), (1, heads, _COPIED_AT_ONCE, head_dim))
        return jax.lax.dynamic_update_slice(target, piece, (slot, 0, start, 0))

    def copy_piece(index: Array, layers: Any) -> Any:
        return jax.tree.map(partial(copy, index * _COPIED_AT_ONCE), layers, source.layers)

    layers = jax.lax.fori_loop(0, -(-length // _COPIED_AT_ONCE), copy_piece, cache.layers)
    return cache.replace(layers=layers, length=cache.length.at[slot].set(length))


@contextlib.contextmanager
def compiling(params: Params, state: State, programs: Iterable[tuple[int, ...]]) -> Iterator[None]:
    """Compiles `advance` for each set of budgets while the block runs. Only tracing holds the interpreter's lock."""
    with ThreadPoolExecutor() as pool:
        for budgets in programs:
            pool.submit(advance.lower(params, state, 1, budgets[-1], budgets).compile)
        yield


def _each_request(function: Callable[..., Any], *batches: Any) -> Any:
    """`jax.vmap`, which a batch of one does without: its loops then trace sooner, and select nothing."""
    if len(jax.tree.leaves(batches)[0]) > 1:
        return jax.vmap(function)(*batches)
    alone = function(*jax.tree.map(lambda x: jax.lax.squeeze(x, [0]), batches))
    return jax.tree.map(lambda x: jax.lax.expand_dims(x, [0]), alone)


def _written(start: Int[Array, " batch"], count: Int[Array, " batch"], by_position: Array, new: Array) -> Array:
    index = jnp.arange(new.shape[1])
    places = jnp.where(index < count[:, None], start[:, None] + index, by_position.shape[1])
    return by_position.at[jnp.arange(len(new))[:, None], places].set(new, mode="drop")


def _logged(state: State, committed: Int[Array, " batch"], rows: ArrayLike) -> PassLog:
    log, counts = state.log, state.running & (state.cache.length >= state.history.prompt_length)
    is_next = jnp.arange(state.capacity) == log.forwards[:, None]  # one launch, where two scatters take five
    tokens, spent = (
        jnp.where(is_next, jnp.reshape(x, (-1, 1)), old) for x, old in ((committed, log.tokens), (rows, log.rows))
    )
    return PassLog(log.forwards + counts, tokens, spent)
