"""Prefill: cache a prompt in chunks, give it a row of the batch, and draft from its last token."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tidar_jax.attention.masks import TreeMask
from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.errors import require
from tidar_jax.decoding.decoder import Decoder
from tidar_jax.decoding.sampling import Sampling
from tidar_jax.decoding.state import Draft, History, PassLog, State, Status, idle_state
from tidar_jax.decoding.step import step
from tidar_jax.model.cache import Cache
from tidar_jax.model.layers import Params
from tidar_jax.model.transformer import Rows, Transformer


class Request(NamedTuple):
    prompt: list[int]
    limit: int  # on prompt and output together
    seed: int


def make_requests(
    model: Transformer, prompts: Sequence[Sequence[int]], config: GenerationConfig, seeds: Sequence[int | None] | None
) -> list[Request]:
    """A prompt with no seed of its own gets one from the call's seed and its index."""
    context, requests = model.config.context, []
    seeds = [None] * len(prompts) if seeds is None else seeds
    require(len(seeds) == len(prompts), f"there are {len(seeds)} seeds for {len(prompts)} prompts")
    for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        name = "the prompt" if len(prompts) == 1 else f"prompt {index + 1}"
        require(0 < len(prompt) < context, f"{name} has {len(prompt)} tokens; this model takes 1 to {context - 1}")
        if seed is None:
            seed = int(np.random.SeedSequence([config.seed, index]).generate_state(1, np.uint64)[0])
        require(isinstance(seed, int | np.integer) and 0 <= seed < 2**64, f"{name}'s seed must be from 0 to 2^64 - 1")
        requests.append(Request(list(prompt), min(len(prompt) + config.max_new_tokens, context), int(seed)))
    return requests


def capacity_for(model: Transformer, tokens: int, batch: int = 1) -> int:
    """The cache's length bucket: a power of two, roomy where memory allows, so that few are compiled."""
    bucket = max(1 << (tokens - 1).bit_length(), 1024 if batch <= 8 else 256)
    return min(bucket, -(-model.config.context // 256) * 256)


def chunk_for(model: Transformer, tokens: int) -> int:
    """The prompt's length bucket. A CPU is at full speed with few rows, and pays for each padded one."""
    small, large = (32, 128) if model.execution.platform == "cpu" else (128, 1024)
    return small if tokens <= 2 * large else large


def read_chunk(
    params: Params, model: Transformer, cache: Cache, tokens: Int[Array, " capacity"], stop: ArrayLike, chunk: int
) -> tuple[Cache, Float[Array, "chunk width"]]:
    """Cache one request's next `chunk` tokens, but none from `stop` on."""
    rows = jnp.arange(chunk)[None]
    positions = cache.length[:, None] + rows
    mask = TreeMask(cache.length, jnp.tri(chunk, dtype=bool)[None])
    hidden, own = model.forward(params, Rows(tokens[positions], positions), mask, cache.layers)
    return cache.append(own, rows, jnp.minimum(chunk, stop - cache.length)), hidden[0]


@functools.partial(jax.jit, static_argnames=("model", "chunk"), donate_argnames="cache")
def _read(params: Params, model: Transformer, cache: Cache, tokens: Array, start: int, stop: int, chunk: int) -> Cache:
    return jax.lax.while_loop(
        lambda cache: cache.length[0] < stop,
        lambda cache: read_chunk(params, model, cache, tokens, stop, chunk)[0],
        cache.replace(length=jnp.full(1, start, jnp.int32)),
    )


@functools.partial(jax.jit, donate_argnames="state")
def _place(state: State, row: int, cache: Cache, history: History) -> State:
    draft = Draft.of_anchor(history.tokens[cache.length[0]], state.decoder.nodes)
    log = PassLog(jnp.int32(0), jnp.zeros_like(history.tokens), jnp.zeros_like(history.tokens))
    new = jax.tree.map(lambda x: x[0], cache), history, draft, log
    old = state.cache, state.history, state.draft, state.log
    cache, history, draft, log = jax.tree.map(lambda batch, one: batch.at[row].set(one), old, new)
    return state.replace(cache=cache, history=history, draft=draft, log=log)


empty_cache = jax.jit(Cache.empty, static_argnums=(0, 1, 2))


class PromptReader:
    """Reads prompts one at a time, so none is padded to another's length, and what two share is read once."""

    def __init__(self, params: Params, model: Transformer, capacity: int) -> None:
        self._params, self._model, self._capacity = params, model, capacity
        self._cache = empty_cache(model, 1, capacity)
        self._cached: list[int] = []

    def compile(self, state: State, requests: Sequence[Request]) -> State:
        """Run every program that admitting `requests` needs, with no work to do. `state` must be idle."""
        for chunk in {chunk_for(self._model, len(request.prompt)) for request in requests}:
            self._cache = _read(self._params, self._model, self._cache, self._padded([]), 0, 0, chunk)
        return _place(state, 0, self._cache, self._history(state, Request([], 0, 0), Status.IDLE))

    def admit(self, state: State, row: int, request: Request) -> State:
        """Put a request in `row`, with its last token as the anchor. The next step finishes its prefill."""
        tokens = request.prompt[:-1]
        pairs = enumerate(zip(tokens, self._cached, strict=False))
        shared = next((index for index, (a, b) in pairs if a != b), min(len(tokens), len(self._cached)))
        chunk = chunk_for(self._model, len(request.prompt))
        self._cache = _read(self._params, self._model, self._cache, self._padded(tokens), shared, len(tokens), chunk)
        self._cached = tokens
        return _place(state, row, self._cache, self._history(state, request, Status.RUNNING))

    def _padded(self, tokens: list[int]) -> np.ndarray:
        return np.pad(np.array(tokens, np.int32), (0, self._capacity - len(tokens)))

    def _history(self, state: State, request: Request, status: Status) -> History:
        seen = np.zeros(state.decoder.vocab_size, bool)
        seen[request.prompt] = True
        seed = np.array(divmod(request.seed, 2**32), np.uint32)
        length, limit, code = np.array([len(request.prompt), request.limit, status], np.int32)
        return jax.device_put(History(self._padded(request.prompt), seen, length, limit, seed, code))  # type: ignore[arg-type]


def prefill(
    params: Params,
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    config: GenerationConfig = GenerationConfig(),  # noqa: B008  (frozen)
    seeds: Sequence[int | None] | None = None,
) -> State:
    """The state with each prompt cached and a first draft made. No output is committed yet."""
    requests = make_requests(decoder.model, prompts, config, seeds)
    capacity = capacity_for(decoder.model, max(request.limit for request in requests), len(requests))
    state = idle_state(decoder, Sampling.create(config), len(requests), capacity)
    reader = PromptReader(params, decoder.model, capacity)
    for row, request in enumerate(requests):
        state = reader.admit(state, row, request)
    return step(params, state)
