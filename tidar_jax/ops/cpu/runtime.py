"""Calling a kernel from JAX. It is compiled for the shapes of the call, and registered with XLA, when it is traced."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from llvmlite import ir

from tidar_jax.ops.cpu import compiler
from tidar_jax.ops.cpu.compiler import is_arm, target
from tidar_jax.ops.cpu.language import (
    INT,
    INT32,
    Index,
    Span,
    Tensor,
    Value,
    Variable,
    address_of,
    call,
    function,
    leave,
    local,
    loop,
    minimum,
    repeat,
    static,
    when,
)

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


def launch(
    kernel: Callable[..., None], inputs: tuple, outputs: tuple, aliases: int = 0, lingers: bool = True, **options: Any
) -> Any:
    """Runs `kernel(grid, *inputs, *outputs, **options)`, which gets a Tensor for each array in those pytrees.

    `outputs` holds shapes, and includes any scratch space. Its first `aliases` arrays are the first inputs, changed in
    place. If it `lingers`, the other cores wait a little for the next kernel, and otherwise go back to XLA at once.
    """
    (arrays, results), structure = map(jax.tree.leaves, (inputs, outputs)), jax.tree.structure((*inputs, *outputs))
    arrays = list(map(jax.numpy.asarray, arrays))
    shapes = [(x.dtype.name, x.shape) for x in (*arrays, *results)]
    signature = compiler.fingerprint(kernel.__qualname__, structure, shapes, len(arrays), lingers, options)
    name = f"tidar_{kernel.__name__.strip('_')}_{signature}"

    def build(module: ir.Module) -> None:
        with function(module, "body", 4) as (buffers, *place):
            addresses, grid = Tensor.at(buffers, "int64", len(shapes)), Grid(*place)
            tensors = (Tensor.at(addresses[index], dtype, *shape) for index, (dtype, shape) in enumerate(shapes))
            kernel(grid, *jax.tree.unflatten(structure, tensors), **options)
        description = static(module, describe(arrays, results, grid.tasks, lingers))
        with function(module, "entry", 1) as (frame,):
            leave(call("handle", INT, frame, address_of(module.globals["body"]), description.address))

    with _registering:
        if name not in _registered:
            entry = ctypes.cast(compiler.load(name, build, handle=_handler()), ctypes.CFUNCTYPE(None))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
            _registered.add(name)
    in_place = {index: index for index in range(aliases)}
    run = jax.ffi.ffi_call(name, results, input_output_aliases=in_place, vmap_method="sequential")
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
    return compiler.load(f"handler_{compiler.fingerprint()}", build_handler)


# XLA's side of a kernel: the structs of jaxlib's `xla/ffi/api/c_api.h`, and the handler that reads them.


# Of the fields that are used, in bytes, under the header's names less `XLA_FFI_`. A test holds them to the header.
OFFSETS = {
    "CallFrame": {"extension_start": 8, "api": 16, "ctx": 24, "args": 40, "rets": 80},
    "Args": {"size": 16, "args": 32},
    "Rets": {"size": 16, "rets": 32},
    "Buffer": {"dtype": 16, "data": 24, "rank": 32, "dims": 40},
    "InternalExtension": {"type": 8},
    "Metadata_Extension": {"metadata": 24},
    "Metadata": {"api_version": 8},
    "Api_Version": {"major_version": 16, "minor_version": 20},
    "Api": {
        "XLA_FFI_Error_Create": 48,
        "XLA_FFI_Error_Destroy": 64,
        "XLA_FFI_ThreadPool_Schedule": 136,
        "XLA_FFI_ThreadPool_NumThreads": 144,
    },
}
# The arguments of those functions, a word each, after `struct_size` and `extension_start`.
ARGUMENTS = {
    "Error_Create": ("message", "errc"),
    "Error_Destroy": ("error",),
    "ThreadPool_Schedule": ("ctx", "task", "data"),
    "ThreadPool_NumThreads": ("ctx", "num_threads"),
}
CONSTANTS = {"Extension_Metadata": 1, "Error_Code_INVALID_ARGUMENT": 3}
DTYPES = {"bool": 1, "int8": 2, "int32": 4, "uint32": 8, "float16": 10, "float32": 11}
API_VERSION = 0, 3  # the oldest that has all of the above

_MOST_BUFFERS = 1024
_SHARED_FROM_BYTES = 2**17  # a smaller kernel ends sooner than another core could join in
_MISMATCH = b"a CPU kernel was called with other shapes than it was compiled for"


def describe(inputs: Sequence, outputs: Sequence, tasks: Sequence[int], lingers: bool = True) -> list[int]:
    """What `handle` must know of a kernel, in the order that it reads it. `tasks` has a count for each stage."""
    assert len(inputs) + len(outputs) <= _MOST_BUFFERS
    words: list[int] = []
    for buffers in (inputs, outputs):
        words += [len(buffers), *(word for x in buffers for word in (DTYPES[x.dtype.name], x.ndim, *x.shape))]
    size = sum(x.size * x.dtype.itemsize for x in (*inputs, *outputs))
    return [*words, target().threads if size >= _SHARED_FROM_BYTES else 1, len(tasks), *tasks, _PATIENCE * lingers]


def build_handler(module: ir.Module) -> None:
    """Defines `entry(frame, body, description)`, which answers XLA's every call to every kernel."""
    team = Team(module)
    with function(module, "entry", 3) as (frame, body, description):
        _answer_if_asked_for_the_version(frame)
        words = _reader(description)
        buffers = _checked_buffers(module, frame, words)

        workers, wanted = Variable(1), minimum(_pool_size(frame), next(words))
        with when(wanted > 1), when(team.acquire()):
            workers.value = wanted
            team.gather(wanted, lambda *task: _ask(frame, "ThreadPool_Schedule", _context(frame), *task))

        for stage in loop(next(words)):
            job, tasks = Job(body, buffers.address, stage), next(words)
            sharers = minimum(workers.value, tasks)
            with when(sharers > 1):
                team.share(job, tasks, sharers)
            with when(sharers <= 1):
                for task in loop(tasks):
                    job.run(task, 0)
        with when(workers.value > 1):
            team.release(next(words))


def _answer_if_asked_for_the_version(frame: Value) -> None:
    extension = _read(frame, "CallFrame", "extension_start")
    with when(extension != 0):
        is_asked = _read(extension, "InternalExtension", "type", "int32") == CONSTANTS["Extension_Metadata"]
        with when(is_asked):
            version = _read(extension, "Metadata_Extension", "metadata") + OFFSETS["Metadata"]["api_version"]
            for offset, number in zip(OFFSETS["Api_Version"].values(), API_VERSION, strict=True):
                Tensor.at(version + offset, "int32", 1)[0] = number
            leave(0)


def _checked_buffers(module: ir.Module, frame: Value, words: Iterator[Value]) -> Tensor:
    """The address of each input and output. If one has another shape or dtype than described, XLA gets an error."""
    addresses, count = local(_MOST_BUFFERS, dtype="int64"), Variable(0)
    message = static(module, np.frombuffer(_MISMATCH.ljust(128, b"\0"), np.int64).tolist())

    def expect(actual: Value) -> None:
        with when(actual != next(words)):
            leave(_call_api(frame, "Error_Create", message.address, CONSTANTS["Error_Code_INVALID_ARGUMENT"]))

    for struct, name in (("Args", "args"), ("Rets", "rets")):
        listing = frame + OFFSETS["CallFrame"][name]
        expect(size := _read(listing, struct, "size"))
        for index in loop(size):
            buffer = _word(_read(listing, struct, name), index)
            expect(_read(buffer, "Buffer", "dtype", "int32"))
            expect(rank := _read(buffer, "Buffer", "rank"))
            for axis in loop(rank):
                expect(_word(_read(buffer, "Buffer", "dims"), axis))
            addresses[count.value] = _read(buffer, "Buffer", "data")
            count.value += 1
    return addresses


def _pool_size(frame: Value) -> Value:
    size = local(1, dtype="int64")
    size[0] = 1
    _ask(frame, "ThreadPool_NumThreads", _context(frame), size.address)
    return size[0]


def _ask(frame: Value, name: str, *arguments: Index) -> None:
    """For what a kernel can do without: an error is dropped."""
    error = _call_api(frame, name, *arguments)
    with when(error != 0):
        _call_api(frame, "Error_Destroy", error)


def _call_api(frame: Value, name: str, *arguments: Index) -> Value:
    struct = local(2 + len(ARGUMENTS[name]), dtype="int64")
    for place, word in enumerate((8 * struct.shape[0], 0, *arguments)):
        struct[place] = word
    return call(_read(_read(frame, "CallFrame", "api"), "Api", f"XLA_FFI_{name}"), INT, struct.address)


def _context(frame: Value) -> Value:
    return _read(frame, "CallFrame", "ctx")


def _read(address: Value, struct: str, field: str, dtype: str = "int64") -> Value:
    return Tensor.at(address + OFFSETS[struct][field], dtype, 1)[0]


def _word(address: Value, index: Value) -> Value:
    return Tensor.at(address, "int64", 1)[index]


def _reader(address: Value) -> Iterator[Value]:
    """Each `next` reads a word, and moves on, when the handler runs."""
    place = Variable(0)
    while True:
        place.value += 1
        yield _word(address, place.value - 1)


# Sharing a kernel's tasks among the cores.
#
# The thread that XLA calls is the leader. Its helpers are borrowed from XLA's own pool, so the two never compete for a
# core. They wait a fraction of a millisecond for the next kernel, and then go back to sleep there.
#
# Each worker has a run of consecutive tasks, so that it streams through memory, and when those are done it takes what
# the others have left. So a helper that is late delays nobody.


_LINE = 16  # words: two cache lines, since a CPU may fetch them in pairs
_PATIENCE = 12_000  # pauses before an idle helper leaves. An operation of XLA's that wants the pool waits this long
_PAUSES_PER_YIELD = 4096  # sooner would hand the core to any busy neighbour for a whole time slice

# The team's memory has a line for each of these, and then two for each worker.
_BUSY, _DONE, _JOB, _STAY, _SHARES = range(5)
_LEFT, _END = range(2)  # in a worker's first line: its tasks not yet taken, and the one after its last


class Job(NamedTuple):
    """One stage of a kernel: `body(buffers, stage, task, worker)` for each task."""

    body: Value
    buffers: Value
    stage: Value

    def run(self, task: Value, worker: Index) -> None:
        call(self.body, INT, self.buffers, self.stage, task, worker)


class Team:
    """The process has one. A kernel that finds it busy runs on its own thread."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._memory = static(module, [0] * (_SHARES + 2 * target().threads) * _LINE).reshape(-1, _LINE)
        with function(module, "helper", 1) as (worker,):
            self._help(worker)

    def acquire(self) -> Value:
        return self._memory.atomic("xchg", (_BUSY, 0), 1) == 0

    def release(self, patience: Value) -> None:
        """The helpers leave after this many pauses."""
        self._memory.release((_STAY, 0), patience)
        self._memory.release((_BUSY, 0), 0)

    def gather(self, workers: Value, schedule: Callable[[Value, Value], None]) -> None:
        """Calls back each helper that has left. `schedule(function, argument)` starts one."""
        self._memory.release((_STAY, 0), _PATIENCE)
        for worker in loop(workers, start=1):
            with when(self._presence(worker).acquire(0) == 0):
                self._presence(worker).release(0, 1)
                schedule(address_of(self._module.globals["helper"]), worker)

    def share(self, job: Job, tasks: Value, workers: Value) -> None:
        """Returns when every task is done."""
        for place, word in enumerate((*job, workers)):
            self._memory.release((_JOB, place), word)
        self._memory.release((_DONE, 0), 0)
        for worker in loop(workers):
            start, end = tasks * worker // workers, tasks * (worker + 1) // workers
            self._share(worker)[_END] = end
            self._share(worker).release(_LEFT, end - start)
        self._work(0)
        for _ in _waiting(Variable(0), lambda: self._memory.acquire((_DONE, 0)) < tasks):
            pass

    def _help(self, worker: Value) -> None:
        idle = Variable(0)
        for _ in _waiting(idle, lambda: idle.value < self._memory.acquire((_STAY, 0))):
            with when(self._share(worker).acquire(_LEFT) > 0):
                self._work(worker)
                idle.value = 0
        self._presence(worker).release(0, 0)

    def _work(self, worker: Index) -> None:
        """The job is read only once a task is taken: until that task is counted as done, it cannot change."""
        done, workers = Variable(0), self._memory.acquire((_JOB, 3))
        for turn in loop(workers):
            share = self._share((turn + worker) % workers)
            for _ in repeat(lambda share=share: share.acquire(_LEFT) > 0):  # type: ignore[misc]
                with when((left := share.atomic("sub", _LEFT, 1)) > 0):
                    Job(*(self._memory[_JOB, place] for place in range(3))).run(share[_END] - left, worker)
                    done.value += 1
        with when(done.value > 0):
            self._memory.atomic("add", (_DONE, 0), done.value)

    def _share(self, worker: Index) -> Tensor:
        return self._memory[_SHARES + 2 * worker]

    def _presence(self, worker: Index) -> Tensor:
        return self._memory[_SHARES + 2 * worker + 1]


def _waiting(pauses: Variable, condition: Callable[[], Value]) -> Iterator[None]:
    """Spins, and now and then offers the core to others: with more threads than cores, the awaited one may need it."""
    for _ in repeat(condition):
        yield
        if is_arm():
            call("llvm.aarch64.isb", None, Value(INT32(15)))  # about as long as a pause, where `yield` takes no time
        else:
            call("llvm.x86.sse2.pause", None)
        pauses.value += 1
        with when(pauses.value % _PAUSES_PER_YIELD == 0):
            call("sched_yield", INT32)
