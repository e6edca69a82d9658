"""Writing a pass's keys and values into the cache, for all layers in one call."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from tidar_jax.ops.cpu.language import Tensor, Value, local, loop, maximum, minimum, spans
from tidar_jax.ops.cpu.launch import Grid, launch, require_shape


def append(
    cached: Any, own: Any, rows: Int[Array, "batch path"], length: Int[Array, " batch"], count: Int[Array, " batch"]
) -> Any:
    """`cached`, with the first `count` of `own`'s `rows` at `length` and on. What falls past its end is dropped."""
    (cached, structure), own = jax.tree.flatten(cached), jax.tree.leaves(own)
    batch, heads, capacity, head_dim = cached[0].shape
    for old, new in zip(cached, own, strict=True):
        require_shape("the cache", old, np.float32, batch, heads, capacity, head_dim)
        require_shape("new keys and values", new, np.float32, batch, heads, own[0].shape[2], head_dim)
    require_shape("the rows to keep", rows, np.int32, batch, rows.shape[-1])
    require_shape("the cache's length", length, np.int32, batch)
    require_shape("the count to keep", count, np.int32, batch)
    written = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in cached]
    (written,) = launch(_append, (cached, own, rows, length, count), (written,), aliases=len(cached))
    return jax.tree.unflatten(structure, written)


def _append(grid: Grid, _: Any, own: list[Tensor], rows: Tensor, length: Tensor, count: Tensor, cached: Any) -> None:
    batches, heads, capacity, head_dim = cached[0].shape
    for (array,) in grid.stage(len(own)):
        source, target = _pick(own, array), _pick(cached, array)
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
