"""Training attention and its gradients. A vector holds 16 queries, which visit only the keys that one of them sees."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.ops.attention import HIDDEN_SCORE, KeyRange, KeysValues, RangeMask
from tidar_jax.ops.cpu.language import (
    INTS,
    LANES,
    Span,
    Tensor,
    Value,
    Variable,
    local,
    loop,
    maximum,
    minimum,
    vector,
    where,
)
from tidar_jax.ops.cpu.maths import clear, exp, multiply
from tidar_jax.ops.cpu.runtime import Grid, floats, launch, require_shape

_KEYS = 12  # at a time


class _Seen(NamedTuple):
    """Of the new keys and then the past ones, end to end. `hull` has the first start and the last stop in each tile."""

    ranges: Float[Array, "batch tiles sources 2 16"]
    hull: Int[Array, "batch tiles sources 2"]


@jax.custom_vjp
def attend_ranges(
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    new: KeysValues,
    past: KeysValues | None,
    mask: RangeMask,
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    """`attention.attend_ranges`, for heads whose size is a multiple of 16."""
    return _forward(queries, new, past, mask)[0]


def _forward(queries: Array, new: KeysValues, past: KeysValues | None, mask: RangeMask) -> tuple[Array, Any]:
    across, source, seen = _tiles(queries * queries.shape[-1] ** -0.5).mT, *_joined(queries, new, past, mask)
    column = floats(*across.shape[:-2], 1, LANES)
    results = launch(_attend, (across, source, seen), (floats(*across.shape), column, column), lingers=False)
    weighted, denominator, running_max = (_rows(x.mT, queries) for x in results)
    output = weighted / denominator
    return output, (queries, new, past, mask, output, running_max + jnp.log(denominator))


def _backward(saved: Any, gradient: Array) -> tuple[Array, KeysValues, KeysValues | None, None]:
    queries, new, past, mask, output, log_total = saved
    (source, seen), scale = _joined(queries, new, past, mask), queries.shape[-1] ** -0.5
    by_row = [_tiles(x) for x in (queries * scale, gradient, log_total, (gradient * output).sum(-1, keepdims=True))]
    across, by_head = [x.mT for x in by_row], floats(*queries.shape[:3], *source.keys.shape[2:])
    results = floats(*across[0].shape), KeysValues(by_head, by_head)  # type: ignore[arg-type]
    to_queries, to_source = launch(_gradients, (by_row[:2], across, source, seen), results, lingers=False)

    def to_part(start: int, part: KeysValues | None) -> Any:
        return part and jax.tree.map(lambda x: x[:, :, :, start : start + part.keys.shape[2]].sum(2), to_source)

    return _rows(to_queries.mT, queries) * scale, to_part(0, new), to_part(new.keys.shape[2], past), None


attend_ranges.defvjp(_forward, _backward)


def _tiles(x: Float[Array, "*lead rows width"]) -> Float[Array, "*lead tiles 16 width"]:
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % LANES), (0, 0)])
    return padded.reshape(*x.shape[:-2], -1, LANES, x.shape[-1])


def _rows(tiles: Array, like: Array) -> Array:
    return tiles.reshape(*like.shape[:3], -1, tiles.shape[-1])[:, :, :, : like.shape[3]]


def _joined(queries: Array, new: KeysValues, past: KeysValues | None, mask: RangeMask) -> tuple[KeysValues, _Seen]:
    (batch, kv_heads, _, rows, head_dim), parts, ranges = queries.shape, [new], [mask.new]
    if past is not None and mask.past is not None:
        parts.append(past)
        ranges.append(KeyRange(mask.past.start + new.keys.shape[2], mask.past.stop + new.keys.shape[2]))
    spare = jnp.zeros((batch, kv_heads, _KEYS, head_dim))
    source = jax.tree.map(lambda *arrays: jnp.concatenate([*arrays, spare], 2), *parts)
    require_shape("queries", queries, "float32", *queries.shape[:-1], head_dim // LANES * LANES)
    require_shape("values", source.values, "float32", *source.keys.shape)
    ends = jnp.stack([jnp.broadcast_to(x, (batch, rows)) for each in ranges for x in (each.start, each.stop)], -1)
    ends = _tiles(ends).mT.reshape(batch, -1, len(ranges), 2, LANES)
    start, stop = ends[..., 0, :], ends[..., 1, :]
    hull = jnp.where(start < stop, start, source.keys.shape[2]).min(-1), jnp.where(start < stop, stop, 0).max(-1)
    return source, _Seen(ends.astype("float32"), jnp.stack(hull, -1))


def _attend(
    grid: Grid, queries: Tensor, source: Any, seen: Any, all_weighted: Tensor, denominators: Tensor, maxima: Tensor
) -> None:
    for batch, kv_head, head, tile in grid.stage(*queries.shape[:4]):
        place, scores = (batch, kv_head, head, tile), local(_KEYS, LANES)
        weighted, denominator, running_max = all_weighted[place], Variable(vector(0)), Variable(vector(HIDDEN_SCORE))
        clear(weighted)
        for span, is_seen in _visits(seen, batch, tile, source.keys.shape[2]):
            _product(scores, source.keys[batch, kv_head].window(span), queries[place])
            before = running_max.value
            for key in range(_KEYS):
                running_max.value = maximum(where(is_seen[key], scores[key, Span(0)], HIDDEN_SCORE), running_max.value)
            shrinking = exp(before - running_max.value)
            denominator.value *= shrinking
            for key in range(_KEYS):
                scores[key, Span(0)] = weight = where(is_seen[key], exp(scores[key, Span(0)] - running_max.value), 0)
                denominator.value += weight
            for row in loop(weighted.shape[0]):
                weighted[row, Span(0)] *= shrinking
            _product(weighted, _turned(source.values[batch, kv_head].window(span)), scores, add=True)
        denominators[place][0, Span(0)], maxima[place][0, Span(0)] = denominator.value, running_max.value


def _gradients(
    grid: Grid, by_row: Any, across: Any, source: Any, seen: Any, to_queries: Tensor, to_source: Any
) -> None:
    """Each head has its own gradient of the keys and values, so that no two tasks add to the same."""
    for batch, kv_head, head in grid.stage(*to_queries.shape[:3]):
        to_keys, to_values = (x[batch, kv_head, head] for x in (to_source.keys, to_source.values))
        weights, to_scores = local(_KEYS, LANES), local(_KEYS, LANES)
        for sums in (to_keys, to_values, to_queries[batch, kv_head, head]):
            clear(sums)
        for tile in loop(to_queries.shape[3]):
            place = batch, kv_head, head, tile
            queries, gradient, log_total, mean = (x[place] for x in across)
            for span, is_seen in _visits(seen, batch, tile, source.keys.shape[2]):
                keys, values = (x[batch, kv_head].window(span) for x in (source.keys, source.values))
                _product(weights, keys, queries)
                _product(to_scores, values, gradient)
                for key in range(_KEYS):
                    weight = where(is_seen[key], exp(weights[key, Span(0)] - log_total[0, Span(0)]), 0)
                    weights[key, Span(0)] = weight
                    to_scores[key, Span(0)] = weight * (to_scores[key, Span(0)] - mean[0, Span(0)])
                _product(to_queries[place], _turned(keys), to_scores, add=True)
                _product(to_keys.window(span), to_scores, by_row[0][place], add=True)
                _product(to_values.window(span), weights, by_row[1][place], add=True)


def _visits(seen: Any, batch: Value, tile: Value, keys: int) -> Iterator[tuple[Span, list[Value]]]:
    """Each span of keys that a tile visits, and for each of its keys, the lanes that see it."""
    for source in loop(seen.hull.shape[2]):
        hull, ranges = seen.hull[batch, tile, source], seen.ranges[batch, tile, source]
        for first in loop(minimum(hull[1], keys - _KEYS), maximum(hull[0], 0), _KEYS):
            start, stop = (ranges[end, Span(0)] - (vector(0).bits_as(INTS) + first).as_floats() for end in (0, 1))
            yield Span(first, _KEYS), [(start <= key) & (stop > key) for key in range(_KEYS)]


def _product(out: Tensor, left: Tensor, right: Tensor, add: bool = False) -> None:
    multiply(out, left, lambda k, columns: [right[k, Span(each * LANES)] for each in columns], left.shape[1], add)


def _turned(matrix: Tensor) -> Tensor:
    return replace(matrix, shape=matrix.shape[::-1], strides=matrix.strides[::-1])
