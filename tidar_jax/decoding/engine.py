"""Continuous batching: requests join a running batch, each with its own settings, and leave it when they end."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.errors import require, require_range, whole_number
from tidar_jax.decoding.adaptive import Prices
from tidar_jax.decoding.requests import Request, Result, Update, listed
from tidar_jax.decoding.state import DecodeConfig, PassLog, State, Status
from tidar_jax.decoding.step import (
    PrefixCache,
    admit,
    advance,
    capacity_with_room,
    chunk_for,
    compiling,
    move_request,
    put_request,
)
from tidar_jax.ops.device import running_on
from tidar_jax.text.tokenizer import Tokenizer, Transcript

# Passes between visits to the host, which is when text appears and Ctrl-C is felt.
LONGEST_RUN = 64
_COSTLY_VISIT = 4  # on an accelerator a visit takes as long as a pass, so visits are this many times rarer
_PATIENCE = 3  # steps before moving to a smaller batch. A client that has had its answer often asks again at once


class _Pace(NamedTuple):
    """How soon the host looks again. A visit takes 3 ms, so the clock decides wherever that cannot change a token."""

    seconds: float
    passes: int


_STREAMING, _WATCHING_FOR_STOPS = _Pace(0.15, 4), _Pace(0.05, 1)
_NOT_FINITE = "the model's logits are not finite: its weights are damaged, or overflow this dtype (try float32)"


@dataclass
class _Running:
    index: int
    request: Request
    transcript: Transcript
    prefill_seconds: float
    cached_tokens: int
    decode_seconds: float = 0.0


@dataclass
class _Batch:
    """What the engine has for one size of batch. `rows` are those of its next pass."""

    state: State
    prices: Prices | None
    rows: int
    seconds_per_pass: float = math.inf


class Engine:
    """Made by `Model.engine`. One thread at a time may call it.

    Args:
        prefix: The weights, and the cache of the last prompt that was read, or in a batch of one, answered.
        plans: For each size of batch, its decoder, and what `adaptive`'s passes cost if they were timed. Given several,
            the engine moves its requests to the smallest that holds them, since an idle slot costs a busy one's time.
        request_of: Makes a request from what `submit` is given.
        warm: The programs that this model has already run. The engine adds to it.
        is_lazy: The job is too short to repay loading a program that it may never use.
    """

    def __init__(
        self,
        prefix: PrefixCache,
        plans: Mapping[int, tuple[DecodeConfig, Prices | None]],
        tokenizer: Tokenizer,
        request_of: Callable[..., Request],
        *,
        max_length: int,
        mesh: Mesh | None,
        warm: set[Hashable],
        is_lazy: bool = False,
    ) -> None:
        self._prefix, self._tokenizer, self._request_of, self.max_length = prefix, tokenizer, request_of, max_length
        self._weights = prefix.params, prefix.model
        self._mesh, self._warm, self._is_lazy, self._indices = mesh, warm, is_lazy, itertools.count()
        self._waiting: dict[int, Request] = {}
        self._running: dict[int, _Running] = {}  # by slot
        with running_on(mesh):
            capacity = capacity_with_room(plans[min(plans)][0], list(plans), max_length)
            self._batches = {
                size: _Batch(State.idle(decoder, size, capacity), prices, decoder.budgets[-1])
                for size, (decoder, prices) in sorted(plans.items())
            }
        self._size, self._steps_too_large = min(plans), 0

    @property
    def _state(self) -> State:
        return self._batches[self._size].state

    @_state.setter
    def _state(self, state: State) -> None:
        self._batches[self._size].state = state

    def __len__(self) -> int:
        """The requests that are waiting or running."""
        return len(self._waiting) + len(self._running)

    def submit(self, prompt: Any, **options: Any) -> int:
        """Queue a prompt, with the options of `generate` that concern one request. Returns its updates' `index`."""
        return self.add(self._request_of(prompt, **options))

    def add(self, request: Request) -> int:
        size = f"the prompt and max_new_tokens come to {request.limit} tokens"
        require(request.limit <= self.max_length, f"{size}, and this engine's max_length is {self.max_length}")
        top = self._state.decoder.top_logprobs
        is_computed = not request.config.logprobs or (top is not None and request.config.top_logprobs <= top)
        require(is_computed, "the request asks for more logprobs or top_logprobs than its engine was made with")
        self._waiting[index := next(self._indices)] = request
        return index

    def cancel(self, index: int) -> bool:
        """Drop a request, which gets no more updates. False if it had already ended."""
        for slot, running in self._running.items():
            if running.index == index:
                self._free(slot)
                return True
        return self._waiting.pop(index, None) is not None

    def step(self, passes: int | None = None) -> list[Update]:
        """Fill the free slots, run up to `passes` passes, and return what is new, which may be nothing."""
        passes = self._passes_at(_STREAMING) if passes is None else whole_number("passes", passes)
        require_range("passes", passes, 1)
        if not len(self):
            return []
        with running_on(self._mesh):
            self._prefix.for_weights(*self._weights)  # since another call may have used it
            self._resize()
            if not self._running:
                self._warm_up_prefill(self._waiting.values())
            admitted = self._admit()
            # The host looks sooner while a first token is due, and whenever text can end a request.
            if any(each.request.config.stop for each in self._running.values()):
                passes = min(passes, self._passes_at(_WATCHING_FOR_STOPS))
            seconds = self._advance(passes if all(each.transcript.token_ids for each in self._running.values()) else 1)
            for slot, running in self._running.items():
                if slot in admitted:
                    running.prefill_seconds += seconds
                else:
                    running.decode_seconds += seconds
            return self._collect()

    def passes_in(self, seconds: float) -> int:
        """About how many passes take this long, going by the last ones."""
        return min(max(round(seconds / self._batches[self._size].seconds_per_pass), 1), LONGEST_RUN)

    def _passes_at(self, pace: _Pace) -> int:
        execution = self._weights[1].execution
        if execution.on_cpu_kernels:
            return self.passes_in(pace.seconds)
        return pace.passes * (_COSTLY_VISIT if execution.on_accelerator else 1)

    def warm_up(self) -> None:
        """Compile every program of an idle engine now, so that no request waits for one."""
        require(not len(self), "only an idle engine can be warmed up")
        longest = Request([0] * (self.max_length - 1), self.max_length, 0, GenerationConfig())
        sizes = list(self._batches)
        with running_on(self._mesh):
            self._prefix.for_weights(*self._weights).reserve(self._state.capacity)
            for size in sizes:
                self._size = size
                self._warm_up_prefill([longest])
                self._state = self._state.with_cache()
                self._warm_up_passes()
            for pair in itertools.pairwise(self._batches.values()):
                for target, source in itertools.permutations(pair):
                    target.state = move_request(target.state, 0, source.state, 0)
        self._size = sizes[0]
        if self._size == 1:
            self._state = self._state.replace(cache=None)

    def _resize(self) -> None:
        """A step at a time, so that only neighbouring sizes need a program to move requests between them."""
        sizes = list(self._batches)
        wanted = next((size for size in sizes if size >= len(self)), sizes[-1])
        self._steps_too_large = (self._steps_too_large + 1) * (wanted < self._size)
        while wanted > self._size or (wanted < self._size and (self._steps_too_large > _PATIENCE or not self._running)):
            source, running = self._state, self._running
            self._state = source.with_status(np.full(self._size, Status.IDLE))
            if self._size == 1 and source.cache:
                self._state = self._state.replace(cache=None)
            self._size = sizes[sizes.index(self._size) + (1 if wanted > self._size else -1)]
            if self._size == 1 and running:
                self._state = self._state.replace(cache=self._prefix.take(source.capacity))
            for slot, source_slot in enumerate(running):
                self._state = move_request(self._state, slot, source, source_slot)
            self._running = dict(enumerate(running.values()))

    def _admit(self) -> list[int]:
        free = [slot for slot in range(self._size) if slot not in self._running][: len(self._waiting)]
        for slot in free:
            request, started = self._waiting.pop(index := next(iter(self._waiting))), time.perf_counter()
            self._state = jax.block_until_ready(admit(self._state, slot, request, self._prefix))
            transcript = Transcript(self._tokenizer, request.config.stop_strings, request.continued(self._tokenizer))
            self._running[slot] = _Running(
                index, request, transcript, time.perf_counter() - started, self._prefix.reused_tokens
            )
        return free

    def _advance(self, passes: int) -> float:
        """Returns the seconds that it took."""
        batch = self._batches[self._size]
        decoder, prices, rows = batch.state.decoder, batch.prices, batch.rows
        if prices:
            self._state = self._state.replace(price=jax.device_put(np.float32(prices.drafting)))
        self._warm_up_passes()
        started = time.perf_counter()
        self._state, done, wanted = advance(self._prefix.params, self._state, passes, rows, decoder.compiled_with(rows))
        (done, wanted), seconds = jax.device_get((done, wanted)), time.perf_counter() - started
        if prices and decoder.model.execution.on_cpu_kernels:
            prices.correct(rows, int(done), seconds)
        batch.rows, batch.seconds_per_pass = int(wanted), seconds / int(done)
        return seconds

    def _collect(self) -> list[Update]:
        state, updates = self._state, []
        tokens, lengths, statuses = jax.device_get((state.history.tokens, state.cache.length, state.history.status))
        wants_logprobs = any(running.request.config.logprobs for running in self._running.values())
        by_position = jax.device_get(state.logprobs) if wants_logprobs else None

        def logprobs(slot: int, running: _Running, skipped: int = 0) -> tuple[Any, Any, Any]:
            config, start = running.request.config, len(running.request.prompt)
            span = slice(start + skipped, start + len(running.transcript.token_ids))
            if not config.logprobs:
                return None, None, None
            return listed(jax.tree.map(lambda x: x[slot, span], by_position), config.top_logprobs)

        for slot, running in list(self._running.items()):
            transcript, known, result = running.transcript, len(running.transcript.token_ids), None
            transcript.extend(tokens[slot, len(running.request.prompt) + known : lengths[slot]].tolist())
            if statuses[slot] == Status.NOT_FINITE and not transcript.stopped:
                self._free(slot)
                updates.append(Update(running.index, "", [], None, _NOT_FINITE))
                continue
            if transcript.stopped or statuses[slot] != Status.RUNNING:
                log = jax.tree.map(lambda x, slot=slot: x[slot], jax.device_get(state.log))
                result = _result(running, Status(statuses[slot]), log, *logprobs(slot, running))
                self._free(slot)
            if new := transcript.token_ids[known:]:
                raw, _, top = logprobs(slot, running, known)
                updates.append(Update(running.index, transcript.release(), new, result, None, raw, top))
        return updates

    def _free(self, slot: int) -> None:
        del self._running[slot]
        with running_on(self._mesh):
            statuses = np.where(np.arange(self._size) == slot, Status.IDLE, jax.device_get(self._state.history.status))
            self._state = state = self._state.with_status(statuses)
        if self._size == 1:  # the next prompt, such as a chat's next turn, may start with this text
            tokens, (length,) = jax.device_get((state.history.tokens, state.cache.length))
            self._prefix.for_weights(*self._weights).keep(state.cache, tokens[0, :length].tolist())
            self._state = state.replace(cache=None)

    def _warm_up_prefill(self, requests: Iterable[Request]) -> None:
        """Compile and run each program once before the clock starts, since a first run is slow on a CPU."""
        state, prefix = self._state, self._prefix
        lengths = 0, max(len(request.prompt) for request in requests)
        chunks = {chunk_for(prefix.model, tokens, state.capacity) for tokens in lengths}
        if not (cold := [chunk for chunk in chunks if self._is_cold(chunk)]):
            return
        programs = [budgets for budgets in self._programs() if self._is_cold(budgets)]
        with compiling(prefix.params, state.replace(cache=state.cache or prefix.cache(state.capacity)), programs):
            for chunk in cold:
                prefix.warm_up(state.capacity, chunk)
                nothing = Request([0], 0, 0, GenerationConfig())
                state = put_request(state, 0, nothing, state.cache and prefix.cache(state.capacity))
                self._state = state = state.with_status(np.full(self._size, Status.IDLE))
                self._warm.add(self._name(chunk))

    def _warm_up_passes(self) -> None:
        """Run the passes that may come next, with every request paused."""
        for budgets in filter(self._is_cold, self._programs()):
            status, draft = jax.tree.map(np.array, (self._state.history.status, self._state.draft))
            state = self._state.with_status(np.full_like(status, Status.IDLE))
            for rows in budgets:
                state = jax.block_until_ready(advance(self._prefix.params, state, 1, rows, budgets)[0])
            self._state = state.with_status(status).replace(draft=jax.device_put(draft))
            self._warm.add(self._name(budgets))

    def _programs(self) -> list[tuple[int, ...]]:
        decoder = self._state.decoder
        return list(
            dict.fromkeys(
                map(decoder.compiled_with, [self._batches[self._size].rows] if self._is_lazy else decoder.budgets[::-1])
            )
        )

    def _is_cold(self, program: Hashable) -> bool:
        return self._name(program) not in self._warm

    def _name(self, program: Hashable) -> Hashable:
        return self._state.decoder, self._state.history.tokens.shape, program


def _result(running: _Running, status: Status, log: PassLog, raw: Any, sampled: Any, top: Any) -> Result:
    transcript, request = running.transcript, running.request
    transcript.close()
    # A stop string can cut a pass short, and leave the passes after it unused.
    totals, count = np.cumsum(log.tokens[: log.forwards]), len(transcript.token_ids)
    totals = np.minimum(totals[: totals.searchsorted(count) + 1], count)
    return Result(
        text=transcript.text,
        token_ids=transcript.token_ids,
        prompt_token_ids=request.prompt,
        finish_reason=request.finish_reason(transcript.stopped or status == Status.SAW_EOS),
        forwards=len(totals),
        tokens_per_pass=np.diff(totals, prepend=0).tolist(),
        rows_per_pass=log.rows[: len(totals)].tolist(),
        text_per_pass=transcript.pieces(totals.tolist()),
        prefill_seconds=running.prefill_seconds,
        decode_seconds=running.decode_seconds,
        seed=request.given_seed if request.config.temperature else None,
        logprobs=raw,
        sampled_logprobs=sampled,
        top_logprobs=top,
        cached_tokens=running.cached_tokens,
    )
