"""XLA's side of a kernel: the structs of jaxlib's `xla/ffi/api/c_api.h`, and the handler that reads them."""

from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir

from tidar_jax.ops.cpu.compiler import target
from tidar_jax.ops.cpu.language import (
    INT,
    Index,
    Tensor,
    Value,
    Variable,
    call,
    function,
    leave,
    local,
    loop,
    minimum,
    static,
    when,
)
from tidar_jax.ops.cpu.threads import Job, Team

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


def describe(inputs: Sequence, outputs: Sequence, tasks: Sequence[int]) -> list[int]:
    """What `handle` must know of a kernel, in the order that it reads it. `tasks` has a count for each stage."""
    assert len(inputs) + len(outputs) <= _MOST_BUFFERS
    words: list[int] = []
    for buffers in (inputs, outputs):
        words += [len(buffers), *(word for x in buffers for word in (DTYPES[x.dtype.name], x.ndim, *x.shape))]
    size = sum(x.size * x.dtype.itemsize for x in (*inputs, *outputs))
    return [*words, target().threads if size >= _SHARED_FROM_BYTES else 1, len(tasks), *tasks]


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
            team.release()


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
