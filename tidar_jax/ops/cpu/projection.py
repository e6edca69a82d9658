"""The matmul, of few rows or many, with the norm before it and LoRA, the gate, the residual or RoPE after it."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Shaped

from tidar_jax.ops.cpu.language import (
    CACHE_LINE,
    FLOATS,
    LANES,
    Index,
    Span,
    Tensor,
    Value,
    local,
    loop,
    maximum,
    minimum,
    prefetch,
    spans,
    when,
    where,
)
from tidar_jax.ops.cpu.maths import ReadAhead, exp, inverse_rms, multiply, normalized, padded, sweeps, tiling
from tidar_jax.ops.cpu.runtime import Grid, by_rows, floats, launch, require_shape
from tidar_jax.ops.xla import Cap, Finish, Gate, Heads, Linear, Matrix, Norm, Quantized, Residual

# A matrix as the kernels read it: in panels of 32 outputs, each of which is one stream through memory.


PANEL = 2 * LANES


class Panels(struct.PyTreeNode):
    """Panel p has, for each input, a vector from each half of the outputs: those from 16p on in that half.

    So a gate lies beside what it gates. In bfloat16 the two vectors share 16 words, as their low and high bits, and
    a shift or a mask makes either float32. With int8, each output has a `scale`.
    """

    values: Shaped[Array, "panels inputs 32"] | Shaped[Array, "panels inputs 16"]
    scale: Float[Array, " outputs"] | None
    outputs: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, matrix: Matrix, allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty) -> "Panels":
        rows, scale = (np.asarray(matrix.values), matrix.scale) if isinstance(matrix, Quantized) else (matrix, None)
        (outputs, inputs), half = rows.shape, -(-len(rows) // 2)
        count, is_paired = -(-half // LANES), rows.dtype == ml_dtypes.bfloat16
        values = allocate((count, inputs, PANEL), rows.dtype)
        bits = f"uint{8 * values.itemsize}"  # which NumPy copies fastest
        halves = values.view(bits).reshape(count, inputs, *((LANES, 2) if is_paired else (2, LANES)))
        for index, part in enumerate(np.split(np.asarray(rows).view(bits), [half])):
            whole = np.pad(part, ((0, count * LANES - len(part)), (0, 0))) if len(part) < count * LANES else part
            (halves[..., index] if is_paired else halves[:, :, index])[:] = whole.reshape(count, LANES, inputs).mT
        return cls(jax.device_put(values.view(np.uint32) if is_paired else values, may_alias=True), scale, outputs)

    def dense(self) -> Float[np.ndarray, "outputs inputs"]:
        """The reverse of `of`."""
        values, (count, inputs, _) = np.asarray(self.values), self.values.shape
        if self.is_paired:
            halves = values.view(np.uint16).reshape(count, inputs, LANES, 2).transpose(3, 0, 2, 1)
        else:
            halves = values.reshape(count, inputs, 2, LANES).transpose(2, 0, 3, 1)
        rows = halves.reshape(2, -1, inputs)[:, : self.half].reshape(-1, inputs)[: self.outputs]
        rows = rows.view(ml_dtypes.bfloat16) if self.is_paired else rows
        return rows if self.scale is None else rows * np.asarray(self.scale)[:, None]

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.values.shape[1]

    @property
    def half(self) -> int:
        return -(-self.outputs // 2)

    @property
    def is_paired(self) -> bool:
        return self.values.dtype == np.uint32

    @property
    def bytes_per_input(self) -> int:
        """In one panel."""
        return self.values.shape[2] * self.values.dtype.itemsize

    def require(self, name: str, outputs: int, inputs: int) -> None:
        if self.outputs != outputs or self.values.dtype not in (np.uint32, np.float32, np.float16, np.int8):
            raise ValueError(f"a CPU kernel needs {name} with {outputs} outputs, not {self.values.dtype}{self.shape}")
        shape = -(-self.half // LANES), inputs, LANES if self.is_paired else PANEL
        require_shape(name, self.values, self.values.dtype, *shape)
        require_shape(f"the scale of {name}", self.scale, np.float32, outputs)

    # The rest is for kernels, where the fields are Tensors.

    def vectors(self, panel: Index, k: Index, halves: Sequence[int]) -> list[Value]:
        """Input k's weights, as float32."""
        if not self.is_paired:
            return [self.values[panel, k, Span(half * LANES)] for half in halves]  # type: ignore[misc]
        words: Any = self.values[panel, k, Span(0)]
        return [(words & -(2**16) if half else words << 16).bits_as(FLOATS) for half in halves]

    def columns(self, panel: Value) -> list[Span]:
        """The outputs in each of a panel's two vectors."""
        first = panel * LANES
        if self.outputs % PANEL == 0:
            return [Span(first), Span(first + self.half)]
        ends = (0, self.half), (self.half, self.outputs)
        return [Span(first + start, minimum(maximum(stop - start - first, 0), LANES)) for start, stop in ends]


class HugePages:
    """One allocation for all panels. NumPy asks Linux for huge pages there, which a CPU streams a tenth faster."""

    def __init__(self, matrices: Sequence[tuple[tuple[int, int], str]]) -> None:
        sizes = (np.dtype(kind).itemsize * (rows + PANEL) * columns + CACHE_LINE for (rows, columns), kind in matrices)
        self._free = np.empty(sum(sizes), np.uint8)
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """On a cache line, where XLA uses it without a copy."""
        with self._lock:
            start = -self._free.ctypes.data % CACHE_LINE
            taken, self._free = np.split(self._free[start:], [math.prod(shape) * dtype.itemsize])
        return taken.view(dtype).reshape(shape)


_ROWS_PER_TASK = 4  # in the stages before and after the matmul
_LEAD = 8192  # bytes that prefetching stays ahead


def project(
    x: Float[Array, "*rows inputs"], linear: Linear, dtype: str, norm: Norm | None = None, finish: Finish | None = None
) -> Any:
    """`xla.project`, with every matrix as Panels. Activations stay float32."""
    assert dtype == "float32"
    if linear.lora or jax.tree.leaves(finish):  # arrays that have rows too
        return _launch(x, linear, norm, finish)
    return by_rows(lambda x, weights: _launch(x, *weights))(x, (linear, norm, finish))


def _launch(x: Array, linear: Any, norm: Norm | None, finish: Finish | None) -> Any:
    _require_shapes(x, linear, norm, finish)
    (*lead, inputs), outputs = x.shape, linear.outputs
    rows, rank = math.prod(lead), linear.lora.down.outputs if linear.lora else 0
    scratch = floats(rows, padded(inputs)), floats(rows, rank) if rank else None
    y, heads = floats(*lead, outputs // 2 if _gates_itself(finish) else outputs), None
    if isinstance(finish, Heads):
        counts = finish.query_heads(outputs), finish.kv_heads, finish.kv_heads
        heads = tuple(floats(lead[0], count, lead[1], finish.head_dim) if count else None for count in counts)
    y, heads, *_ = launch(_project, (x, linear, norm, finish), (y, heads, *scratch))
    return heads or y


def _gates_itself(finish: Finish | None) -> bool:
    return isinstance(finish, Gate) and finish.gated is None


def _project(
    grid: Grid, x: Tensor, linear: Any, norm: Any, finish: Any, y: Tensor, heads: Any, normed: Tensor, low: Tensor
) -> None:
    weight, bias, lora, rows = linear.weight, linear.bias, linear.lora, normed.shape[0]
    x, y = x.reshape(rows, -1), y.reshape(rows, -1)
    panels = weight.values.shape[0]
    finishes_rows = heads or (isinstance(finish, Residual) and (finish.norm or finish.scale))  # in a stage after it

    for tile in grid.spans(rows, _ROWS_PER_TASK):
        _fetch(lora.down.values if lora else weight.values[grid.first_task(panels)])
        for row in loop(tile.start + tile.size, tile.start):
            for span, value in normalized(x[row], norm):
                normed[row, span] = value
        if lora:
            for panel in loop(lora.down.values.shape[0]):
                sums = _product(normed.window(tile), lora.down, panel, _read_ahead(lora.down, panel, tile.size))
                for row in loop(tile.size):
                    for half, columns in enumerate(lora.down.columns(panel)):
                        low[tile.start + row, columns] = sums[row, Span(half * LANES)] * lora.scale

    for (panel,) in grid.stage(weight.values.shape[0]):
        ahead = _read_ahead(weight, panel, rows)
        with when(panel == grid.first_task(panels)):
            _fetch(weight.values[panel])
        if lora:
            _fetch(lora.up.values[panel])
        for tile in spans(rows, tiling(rows, 2)[0]):
            sums = _product(normed.window(tile), weight, panel, ahead)
            adapted = _product(low.window(tile), lora.up, panel) if lora else sums
            for index in loop(tile.size):
                row, halves = tile.start + index, []
                for half, columns in enumerate(weight.columns(panel)):
                    value = sums[index, Span(half * LANES)]
                    if weight.scale:
                        value *= weight.scale[columns]
                    if lora:
                        is_mask = lora.is_mask.reshape(rows)[row] != 0
                        value = where(is_mask, value + adapted[index, Span(half * LANES)], value)
                    if bias:
                        value += bias[columns]
                    match finish:
                        case Residual(stream=stream) if not finishes_rows:
                            value += stream.reshape(rows, -1)[row, columns]
                        case Gate(gated=Tensor() as gated):
                            value = _gate(finish, value, gated.reshape(rows, -1)[row, columns])
                        case Cap(limit=limit):
                            value = limit - 2 * limit / (1 + exp(value * (2 / limit)))
                    halves.append((columns, value))
                if _gates_itself(finish):
                    (columns, gate), (_, up) = halves
                    halves = [(columns, _gate(finish, gate, up))]
                for columns, value in halves:
                    y[row, columns] = value

    if finishes_rows:
        for tile in grid.spans(rows, _ROWS_PER_TASK):
            for row in loop(tile.start + tile.size, tile.start):
                if heads:
                    _split_heads(y[row], row, finish, *heads)
                else:
                    for span, value in normalized(y[row], finish.norm):
                        total = finish.stream.reshape(rows, -1)[row, span] + value
                        y[row, span] = total * finish.scale[0] if finish.scale else total


def _gate(finish: Gate, gate: Value, up: Value) -> Value:
    return gate / (1 + exp(0 - finish.logit(gate))) * up


def _fetch(weights: Tensor) -> None:
    """The start of a stream, which no earlier step has read ahead to."""
    for offset in loop(min(math.prod(weights.shape) * weights.dtype.itemsize, _LEAD), step=CACHE_LINE):
        prefetch(weights.address + offset)


def _product(x: Tensor, weight: Panels, panel: Value, ahead: ReadAhead | None = None) -> Tensor:
    """`x` times one panel."""

    def vectors(k: Value, halves: Sequence[int]) -> list[Value]:
        if ahead:
            ahead.step()
        return weight.vectors(panel, k, halves)

    sums = local(x.shape[0], PANEL)
    multiply(sums, x, vectors, weight.shape[1])
    return sums


def _read_ahead(weight: Any, panel: Value, rows: int) -> ReadAhead:
    """A panel that is swept once streams past. Any other is in the cache already, and the next comes in meanwhile."""
    count, step = sweeps(rows, 2), weight.bytes_per_input
    return ReadAhead(weight.values[panel].address + (_LEAD if count == 1 else weight.shape[1] * step), step / count)


def _split_heads(y: Tensor, row: Value, heads: Any, queries: Tensor, keys: Tensor, values: Tensor) -> None:
    (_, count, rows, head_dim), (cos, sin, query_scale) = queries.shape, heads.rotation
    y, batch, row, head = y.reshape(-1, head_dim), row // rows, row % rows, local(2, head_dim // 2)
    rotated = (queries, 0, heads.query_norm, query_scale), (keys, count, heads.key_norm, None)
    for out, first, norm, scale in rotated[: 2 if keys else 1]:
        for index in loop(out.shape[1]):
            for span, value in normalized(y[first + index], norm):
                head.reshape(-1)[span] = value
            halves = out[batch, index, row].reshape(2, -1)
            for span in spans(head_dim // 2):
                a, b, c, s = head[0, span], head[1, span], cos[batch, row, span], sin[batch, row, span]
                for half, value in enumerate((a * c - b * s, b * c + a * s)):
                    halves[half, span] = value * scale[batch, row] if scale else value
    for index in loop(heads.kv_heads) if values else ():
        value = y[y.shape[0] - heads.kv_heads + index]
        factor = 1 if heads.value_eps is None else inverse_rms(value, heads.value_eps)
        for span in spans(head_dim):
            values[batch, index, row, span] = value[span] * factor


def _require_shapes(x: Array, linear: Any, norm: Norm | None, finish: Finish | None) -> None:
    weight, bias, lora, outputs = linear.weight, linear.bias, linear.lora, linear.outputs
    *lead, inputs = x.shape
    weight.require("the weight", outputs, inputs)
    require_shape("its input", x, np.float32, *lead, inputs)
    require_shape("the bias", bias, np.float32, outputs)
    require_shape("the norm", norm and norm.scale, np.float32, inputs)
    if lora:
        lora.down.require("LoRA's first matrix", lora.down.outputs, inputs)
        lora.up.require("LoRA's second matrix", outputs, lora.down.outputs)
        require_shape("is_mask", lora.is_mask, bool, *lead)
        assert lora.down.scale is lora.up.scale is None, "LoRA is never quantised"
    match finish:
        case Residual():
            require_shape("the residual stream", finish.stream, np.float32, *lead, outputs)
            require_shape("the norm after it", finish.norm and finish.norm.scale, np.float32, outputs)
            require_shape("the stream's scale", finish.scale, np.float32, 1)
        case Gate(gated=None):
            weight.require("a gated weight", outputs + outputs % 2, inputs)
        case Gate():
            require_shape("what is gated", finish.gated, np.float32, *lead, outputs)
        case Heads(rotation=(cos, sin, query_scale)):
            (batch, rows), head_dim = lead, finish.head_dim
            heads = outputs // head_dim + max(1 - finish.query_heads(outputs), 0)
            weight.require("queries, keys and values", heads * head_dim, inputs)
            for table in (cos, sin):
                require_shape("the rotation", table, np.float32, batch, rows, head_dim // 2)
            require_shape("the queries' scale", query_scale, np.float32, batch, rows)
            for each in (finish.query_norm, finish.key_norm):
                require_shape("a head's norm", each and each.scale, np.float32, head_dim)
