"""A matrix as the kernels read it: in panels of 32 outputs, each of which is one stream through memory."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Shaped

from tidar_jax.ops.cpu.language import CACHE_LINE, FLOATS, LANES, Index, Span, Value, maximum, minimum
from tidar_jax.ops.cpu.launch import require_shape
from tidar_jax.ops.quantization import Matrix, Quantized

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

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        # Room for float32. What is never written takes no memory.
        self._free = np.empty(sum(4 * (outputs + PANEL) * inputs + CACHE_LINE for outputs, inputs in shapes), np.uint8)
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """On a cache line, where XLA uses it without a copy."""
        with self._lock:
            start = -self._free.ctypes.data % CACHE_LINE
            taken, self._free = np.split(self._free[start:], [math.prod(shape) * dtype.itemsize])
        return taken.view(dtype).reshape(shape)
