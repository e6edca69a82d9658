"""Tree attention. A query's keys are summed in the order of their positions, whether they are cached or new."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tidar_jax.ops.cpu.compiler import target
from tidar_jax.ops.cpu.language import (
    LANES,
    Index,
    Span,
    Tensor,
    Value,
    Variable,
    fma,
    local,
    loop,
    maximum,
    minimum,
    spans,
    vector,
    when,
    where,
)
from tidar_jax.ops.cpu.maths import ReadAhead, across_lanes, exp, multiply, padded, sweeps, transpose
from tidar_jax.ops.cpu.runtime import Grid, floats, launch, require_shape

_MOST_QUERIES = 24  # in a task, which holds all their scores
_BLOCK = 2 * LANES  # keys that are multiplied at once


def attend_tree(
    queries: Float[Array, "batch kv_heads group rows head_dim"], new: Any, cache: Any, mask: Any
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """`new` and `cache` are KeysValues, and `mask` is a TreeMask."""
    (batch, kv_heads, group, rows, head_dim), capacity = queries.shape, cache.keys.shape[2]
    require_shape("queries", queries, np.float32, *queries.shape)
    for name, source, count in (("the pass's own", new, rows), ("cached", cache, capacity)):
        for array in (source.keys, source.values):
            require_shape(f"{name} keys and values", array, np.float32, batch, kv_heads, count, head_dim)
    require_shape("the cache's length", mask.length, np.int32, batch)
    require_shape("the visibility", mask.visible, bool, batch, rows, rows)
    require_shape("the positions", mask.positions, np.int32, batch, rows)

    size = _queries_per_task(batch * kv_heads, group * rows)
    scores = floats(target().threads, size, padded(capacity + rows + _BLOCK))
    out = floats(batch, rows, kv_heads, group, head_dim)  # as the next projection reads it, so XLA moves nothing
    return jnp.moveaxis(launch(_attend, (queries, new, cache, mask), (out, scores))[0], 1, 3)


def _queries_per_task(heads: int, queries: int) -> int:
    """Each task reads its head's keys again, which costs about as much as four more queries."""

    def time(size: int) -> int:
        return -(-heads * -(-queries // size) // target().threads) * (size + 4)

    return min(range(min(queries, _MOST_QUERIES), 0, -1), key=time)


def _attend(grid: Grid, queries: Tensor, new: Any, cache: Any, mask: Any, out: Tensor, scratch: Tensor) -> None:
    (batches, kv_heads, group, rows, head_dim), size = queries.shape, scratch.shape[1]
    vectors = [Span(start, min(LANES, head_dim - start)) for start in range(0, head_dim, LANES)]

    for batch, head, tile in grid.stage(batches, kv_heads, -(-group * rows // size)):
        first = minimum(tile * size, group * rows - size)  # the last tile may overlap the one before
        length = minimum(maximum(mask.length[batch], 0), cache.keys.shape[2])
        # What a sliding window has passed is skipped in whole vectors, so that each key keeps its lane.
        skipped = maximum(length + 1 - mask.window, 0) // LANES * LANES if mask.window else 0
        length -= skipped
        keys, values = (each[batch, head].window(Span(skipped)) for each in (cache.keys, cache.values))
        scores, tile_queries = (
            scratch[grid.worker],
            queries[batch, head].reshape(-1, head_dim).window(Span(first, size)),
        )
        _score(scores, tile_queries, keys, length)
        _score(scores.window(Span(0, size), Span(length)), tile_queries, new.keys[batch, head], rows)

        # The rows that a query sees move up to their positions, which is where the cache would hold them.
        denominators = local(size)
        for query in loop(size):
            visible, count = mask.visible[batch, (first + query) % rows], Variable(length)
            if mask.window:
                start = mask.positions[batch, (first + query) % rows] + 1 - mask.window
                for key in loop(minimum(start - skipped, length)):
                    scores[query, key] = -math.inf
            for row in loop(rows):
                score = scores[query, length + row]
                scores[query, count.value] = (
                    where(mask.positions[batch, row] < start, -math.inf, score) if mask.window else score
                )
                with when(visible[row] != 0):
                    count.value += 1
            denominators[query] = _exponentiate(scores[query], count.value, head_dim**-0.5)

        weighted = _weigh(scores, values, length, vectors)
        for query in loop(size):
            member, new_row = (first + query) // rows, (first + query) % rows
            sums, position = [Variable(weighted[query, Span(span.start)]) for span in vectors], Variable(length)
            for row in loop(rows):
                with when(mask.visible[batch, new_row, row] != 0):
                    for total, span in zip(sums, vectors, strict=True):
                        total.value = fma(
                            scores[query, position.value], new.values[batch, head, row, span], total.value
                        )
                    position.value += 1
            for total, span in zip(sums, vectors, strict=True):
                out[batch, new_row, head, member, span] = total.value / denominators[query]


def _score(scores: Tensor, queries: Tensor, keys: Tensor, count: Index) -> None:
    """`scores[query, key] = queries[query] . keys[key]` for `count` keys. It may write a block further."""
    size, head_dim = queries.shape
    block = local(-(-head_dim // LANES) * LANES, _BLOCK)  # transposed, so that a vector holds 16 keys
    ahead = ReadAhead(keys.address + 4 * _BLOCK * head_dim, 4 * _BLOCK / sweeps(size, _BLOCK // LANES))

    def columns_of(k: Value, columns: Sequence[int]) -> list[Value]:
        ahead.step()
        return [block[k, Span(column * LANES)] for column in columns]

    for start in loop(count, step=_BLOCK):
        for column in loop(_BLOCK, step=LANES):
            rows = [keys[minimum(start + column + lane, count - 1)] for lane in range(LANES)]
            for span in spans(head_dim):
                for k, lanes in enumerate(transpose([row[span] for row in rows])):
                    block[span.start + k, Span(column)] = lanes
        multiply(scores.window(Span(0, size), Span(start, _BLOCK)), queries, columns_of, head_dim)


def _exponentiate(scores: Tensor, count: Value, scale: float) -> Value:
    """The softmax's numerators, in place of the first `count` scores. Returns its denominator."""
    scores[Span(count)] = -math.inf  # which fills the last vector with weights of zero
    highest, total = Variable(vector(-math.inf)), Variable(vector(0))
    for start in loop(count, step=LANES):
        highest.value = maximum(highest.value, scores[Span(start)])
    top = across_lanes(maximum, highest.value)
    for start in loop(count, step=LANES):
        scores[Span(start)] = weights = exp((scores[Span(start)] - top) * scale)
        total.value += weights
    return across_lanes(Value.__add__, total.value)


def _weigh(weights: Tensor, values: Tensor, count: Value, vectors: list[Span]) -> Tensor:
    """`weights @ values` over the first `count` keys, a block at a time, which stays in the cache between sweeps."""
    size, head_dim = weights.shape[0], values.shape[1]
    weighted = local(size, len(vectors) * LANES)
    for start in loop(size * len(vectors) * LANES, step=LANES):
        weighted.reshape(-1)[Span(start)] = 0
    ahead = ReadAhead(values.address + 4 * _BLOCK * head_dim, 4 * head_dim / sweeps(size, len(vectors)))
    for start in loop(count, step=_BLOCK):

        def columns_of(k: Value, columns: Sequence[int], start: Value = start) -> list[Value]:
            ahead.step()
            return [values[start + k, vectors[column]] for column in columns]

        block = weights.window(Span(0, size), Span(start))
        multiply(weighted, block, columns_of, minimum(count - start, _BLOCK), add=True)
    return weighted


# Writing a pass's keys and values into the cache, for all layers in one call.


def append(
    cached: Any, new: Any, rows: Int[Array, "batch path"], length: Int[Array, " batch"], count: Int[Array, " batch"]
) -> Any:
    """`cached`, with the first `count` of `new`'s `rows` at `length` and on. What falls past its end is dropped."""
    (cached, structure), new = jax.tree.flatten(cached), jax.tree.leaves(new)
    batch, heads, capacity, head_dim = cached[0].shape
    for old, fresh in zip(cached, new, strict=True):
        require_shape("the cache", old, np.float32, batch, heads, capacity, head_dim)
        require_shape("new keys and values", fresh, np.float32, batch, heads, new[0].shape[2], head_dim)
    require_shape("the rows to keep", rows, np.int32, batch, rows.shape[-1])
    require_shape("the cache's length", length, np.int32, batch)
    require_shape("the count to keep", count, np.int32, batch)
    written = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in cached]
    (written,) = launch(_append, (cached, new, rows, length, count), (written,), aliases=len(cached))
    return jax.tree.unflatten(structure, written)


def _append(grid: Grid, _: Any, new: list[Tensor], rows: Tensor, length: Tensor, count: Tensor, cached: Any) -> None:
    batches, heads, capacity, head_dim = cached[0].shape
    for (array,) in grid.stage(len(new)):
        source, target = _pick(new, array), _pick(cached, array)
        for batch in loop(batches):
            start = maximum(length[batch], 0)
            for index in loop(minimum(minimum(count[batch], rows.shape[1]), capacity - start)):
                row = minimum(maximum(rows[batch, index], 0), source.shape[2] - 1)
                for head in loop(heads):
                    for span in spans(head_dim):
                        target[batch, head, start + index, span] = source[batch, head, row, span]


def _pick(tensors: list[Tensor], index: Value) -> Tensor:
    addresses = local(len(tensors), dtype="int64")
    for place, tensor in enumerate(tensors):
        addresses[place] = tensor.address
    return Tensor.at(addresses[index], tensors[0].dtype, *tensors[0].shape)
