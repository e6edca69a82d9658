"""How many rows `adaptive` gives a drafting pass, and what that pass costs. Both come from timing the real step."""

import contextlib
import hashlib
import json
import logging
import math
import re
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from tidar_jax.config.folders import cache_folder
from tidar_jax.decoding.state import DecodeConfig, Status
from tidar_jax.decoding.step import advance, capacity_for, compiling, state_for
from tidar_jax.model.weights import Params
from tidar_jax.ops.device import identify_device, usual_rows

_MOST_ROWS = 128
# What a pass costs beyond a plain one, over the tokens that twice the rows add to it. Below the one twice the rows may
# be better, and above the other, half.
_CHEAP, _DEAR = 0.4, 1.4
_MARGIN = 1.05  # drafting must promise this much more than plain passes
_ROUNDS = range(3, 16)  # of timing, which goes on until each budget's best two agree
_AGREEMENT = 1.05
_WAS_BUSY = 0.7  # a pass that takes less than this share of its saved time shows that it was timed on a busy machine
_MEMORY = 16  # passes after which an earlier time counts for half

_known: dict[Path, "Prices"] = {}


@dataclass
class Prices:
    """Seconds for a pass of each budget: the plain one and, if drafting pays, one more. `file` has the first times."""

    seconds: dict[int, float]
    file: Path

    def __post_init__(self) -> None:
        self._timed = dict(self.seconds)

    @property
    def drafting(self) -> float:
        """In plain passes."""
        return self.seconds[max(self.seconds)] / self.seconds[1]

    def correct(self, rows: int, passes: int, seconds: float) -> None:
        """From passes that were really decoded. Only for a device where a pass's rows cannot change the tokens."""
        each, before = seconds / passes, self.seconds[rows]
        self.seconds[rows] += (min(each, 2 * before) - before) * (1 - 0.5 ** (passes / _MEMORY))  # a stall is no price
        if each < _WAS_BUSY * self._timed[rows] and _known.get(self.file) is self:
            del _known[self.file]
            with contextlib.suppress(OSError):
                self.file.unlink()  # so the next call chooses again


def with_budgets(
    params: Params, decoder: DecodeConfig, batch: int, longest: int, prompt: int
) -> tuple[DecodeConfig, Prices | None]:
    """The decoder with its budgets chosen, if they were left open, for requests with a `prompt` of about this length.

    Times are kept on disk, which saves compiling the budgets that lost, and gives a command the same passes each time.
    """
    if decoder.budgets:
        return decoder, None
    context = 1 << (prompt.bit_length() - 1) if prompt >= 512 else 0  # rounded down, so real passes are never cheaper
    weights = [(x.dtype, x.sharding.num_devices) for x in jax.tree.leaves(decoder.model.output_weights(params))]
    device, capacity = identify_device(decoder.model.execution), capacity_for(decoder.model, longest, batch)
    setting = device, weights, re.sub(" at 0x[0-9a-f]+", "", repr(decoder)), batch, capacity, context
    file = cache_folder() / "prices" / f"{hashlib.sha256(repr(setting).encode()).hexdigest()[:16]}.json"

    def time(rows: int) -> dict[int, float]:
        return _time_passes(params, _with(decoder, (1, rows)), batch, longest, context)

    if (prices := _known.get(file)) is None:
        least = decoder.method.fewest_rows
        first = max(usual_rows(decoder.model.execution) // batch, least)
        # On an accelerator another budget takes longer to compile than most jobs to run.
        allowed = range(first, first + 1) if decoder.model.execution.on_accelerator else range(least, _MOST_ROWS + 1)
        prices = _known[file] = Prices(
            _saved(file, lambda: search(time, first, allowed, decoder.drafter.tokens_per_doubling)), file
        )
        if batch == len(prices.seconds) == 1:
            message = (
                "Drafting passes took too long on this device, so decoding is plain. To time them again, delete %s"
            )
            logging.getLogger("tidar_jax").warning(message, file)
    return _with(decoder, tuple(prices.seconds)), prices


def search(time: Callable[[int], dict[int, float]], first: int, allowed: range, gain: float) -> dict[int, float]:
    """The times of the most promising budget and of one row. `time(rows)` gives those, and has to compile both.

    `gain` is the tokens that twice the rows add to a pass.
    """
    tried, rows = dict[int, dict[int, float]](), first

    def price(rows: int) -> float:
        return tried[rows][rows] / tried[rows][1]

    def promise(rows: int) -> float:
        return (1 + gain * math.log2(rows)) / price(rows)

    while rows not in tried:
        tried[rows] = time(rows)
        if rows != max(tried, key=promise):
            break
        if price(rows) < 1 + _CHEAP * gain and 2 * rows in allowed:
            rows *= 2
        elif price(rows) > 1 + _DEAR * gain and math.ceil(rows / 2) in allowed:
            rows = math.ceil(rows / 2)
    if max(tried, key=promise) < first:  # a busy moment slows the larger pass most, and the choice is kept for good
        tried[first] = {rows: min(seconds, tried[first][rows]) for rows, seconds in time(first).items()}
    best = max(tried, key=promise)
    return tried[best] if promise(best) > _MARGIN else {1: tried[best][1]}


def _with(decoder: DecodeConfig, budgets: tuple[int, ...]) -> DecodeConfig:
    return replace(decoder, method=replace(decoder.method, budgets=budgets))


def _time_passes(params: Params, decoder: DecodeConfig, batch: int, longest: int, context: int) -> dict[int, float]:
    """The best of several turns, after `context` made-up tokens."""
    state = state_for(decoder, batch, longest).with_cache()
    tokens = np.tile(np.arange(state.capacity, dtype=np.int32) % decoder.vocab_size, (batch, 1))
    state = state.replace(history=state.history._replace(tokens=jax.device_put(tokens)))
    with compiling(params, state, {decoder.compiled_with(rows) for rows in decoder.budgets}):
        pass  # side by side, which is sooner than one at each first call
    times: dict[int, list[float]] = {rows: [] for rows in decoder.budgets}

    def one_pass(rows: int) -> None:
        nonlocal state
        state = jax.block_until_ready(advance(params, state, 1, rows, decoder.compiled_with(rows))[0])

    for turn in range(_ROUNDS.stop):
        for rows, seen in times.items():
            cache = state.cache.replace(length=jax.device_put(np.full(batch, context, np.int32)))
            state = state.replace(cache=cache).with_status(np.full(batch, Status.RUNNING))
            seen.append(timeit.timeit(lambda rows=rows: one_pass(rows), number=1))  # type: ignore[misc]
            seen.sort()
        if turn in _ROUNDS and all(seen[1] < _AGREEMENT * seen[0] for seen in times.values()):
            break
    return {rows: seen[0] for rows, seen in times.items()}


def _saved(file: Path, measure: Callable[[], dict[int, float]]) -> dict[int, float]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(file.read_text(encoding="utf-8")))
    seconds = measure()
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(list(seconds.items())), encoding="utf-8")
    return seconds
