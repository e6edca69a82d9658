"""Calling a kernel from JAX. It is compiled for the shapes of the call, and registered with XLA, when it is traced."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from llvmlite import ir

from tidar_jax.ops.cpu import call_frame, compiler
from tidar_jax.ops.cpu.language import INT, Span, Tensor, Value, address_of, call, function, leave, static, when

_registering = threading.Lock()
_registered: set[str] = set()


class Grid:
    """A kernel is a series of stages. The tasks of one run on any cores, and all end before the next stage begins."""

    def __init__(self, stage: Value, task: Value, worker: Value) -> None:
        self._stage, self._task = stage, task
        self.worker = worker  # below `target().threads`, and no two running tasks have the same
        self.tasks: list[int] = []

    def stage(self, *counts: int) -> Iterator[list[Value]]:
        """A task for each combination of indices below `counts`."""
        with when(self._stage == len(self.tasks)):
            yield [self._task // math.prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts)]
        self.tasks.append(math.prod(counts))

    def first_task(self, tasks: int) -> Value:
        """Where this worker will most likely begin, in a stage with that many."""
        return self.worker * tasks // compiler.target().threads

    def spans(self, total: int, size: int) -> Iterator[Span]:
        """A stage with a task for each span in `total`."""
        whole, rest = divmod(total, size)
        for (task,) in self.stage(whole + bool(rest)):
            for length, applies in ((size if whole else 0, task < whole), (rest, task == whole)):
                if length:
                    with when(applies):
                        yield Span(task * size, length)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def require_shape(name: str, array: Any, dtype: Any, *shape: int) -> None:
    """A kernel addresses memory by shapes, so a wrong one must not reach it. None is what was left out."""
    if array is not None and (array.dtype, array.shape) != (np.dtype(dtype), shape):
        raise ValueError(f"a CPU kernel needs {name} as {np.dtype(dtype)}{[*shape]}, not {array.dtype}{[*array.shape]}")


def launch(kernel: Callable[..., None], inputs: tuple, outputs: tuple, aliases: int = 0, **options: Any) -> Any:
    """Runs `kernel(grid, *inputs, *outputs, **options)`, which gets a Tensor for each array in those pytrees.

    `outputs` holds shapes, and includes any scratch space. Its first `aliases` arrays are the first inputs, changed in
    place.
    """
    (arrays, results), structure = map(jax.tree.leaves, (inputs, outputs)), jax.tree.structure((*inputs, *outputs))
    arrays = list(map(jax.numpy.asarray, arrays))
    shapes = [(x.dtype.name, x.shape) for x in (*arrays, *results)]
    signature = compiler.fingerprint(kernel.__qualname__, structure, shapes, len(arrays), options)
    name = f"tidar_{kernel.__name__.strip('_')}_{signature}"

    def build(module: ir.Module) -> None:
        with function(module, "body", 4) as (buffers, *place):
            addresses, grid = Tensor.at(buffers, "int64", len(shapes)), Grid(*place)
            tensors = (Tensor.at(addresses[index], dtype, *shape) for index, (dtype, shape) in enumerate(shapes))
            kernel(grid, *jax.tree.unflatten(structure, tensors), **options)
        description = static(module, call_frame.describe(arrays, results, grid.tasks))
        with function(module, "entry", 1) as (frame,):
            leave(call("handle", INT, frame, address_of(module.globals["body"]), description.address))

    with _registering:
        if name not in _registered:
            entry = ctypes.cast(compiler.load(name, build, handle=_handler()), ctypes.CFUNCTYPE(None))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
            _registered.add(name)
    run = jax.ffi.ffi_call(name, results, input_output_aliases={index: index for index in range(aliases)})
    return jax.tree.unflatten(jax.tree.structure(outputs), run(*arrays))


def by_rows(operation: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
    """For `operation(rows, weights)`: under `jax.vmap`, the batch becomes more rows of one call."""
    batchable = jax.custom_batching.custom_vmap(operation)

    @batchable.def_vmap
    def _(size: int, is_batched: list[Any], rows: Any, weights: Any) -> tuple[Array, bool]:
        assert not any(jax.tree.leaves(is_batched[1])), "a batch shares its weights"
        rows = jax.tree.map(lambda x, has_batch: x if has_batch else jax.lax.broadcast(x, [size]), rows, is_batched[0])
        return batchable(rows, weights), True

    return batchable


@functools.cache
def _handler() -> int:
    return compiler.load(f"handler_{compiler.fingerprint()}", call_frame.build_handler)
