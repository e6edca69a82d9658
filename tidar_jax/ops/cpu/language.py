"""A small language for CPU kernels. Running a kernel's Python builds its LLVM IR, much as JAX traces a function.

Python's own `for` and `if` run while the kernel is built, and `loop` and `when` run in the kernel. Shapes are static.
Arithmetic is IEEE's, in the order written, and a vector has 16 lanes on every CPU (LLVM splits it to fit the
registers), so a kernel's bits follow from its source alone.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

LANES = 16
CACHE_LINE = 64

BIT, INT32, INT, FLOAT, POINTER = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.PointerType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)

_builder = ContextVar[ir.IRBuilder]("builder")


def _operator(on_ints: str, on_floats: str = "", swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = _alike(other, self) if swapped else _alike(self, other)
        return Value(getattr(_builder.get(), on_floats if _element(a.type) == FLOAT else on_ints)(a, b))

    return apply


def _comparison(sign: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        (a, b), builder = _alike(self, other), _builder.get()
        return Value((builder.fcmp_ordered if _element(a.type) == FLOAT else builder.icmp_signed)(sign, a, b))

    return apply


class Value:
    """A number or a vector in the running kernel. Python's numbers, and scalars, broadcast against it."""

    def __init__(self, held: ir.Value) -> None:
        self.ir = held

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of counts, which are never negative
    __and__, __or__, __lshift__ = _operator("and_"), _operator("or_"), _operator("shl")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("this is not known until the kernel runs; use `when` or `where`")

    def bits_as(self, kind: ir.Type) -> "Value":
        return Value(_builder.get().bitcast(self.ir, kind))

    def as_floats(self) -> "Value":
        return Value(_builder.get().sitofp(self.ir, FLOATS))

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """Picks among this vector's lanes, followed by the other's."""
        return Value(_builder.get().shuffle_vector(self.ir, other.ir, INTS(list(lanes))))

    def any(self) -> "Value":
        """Of a comparison between vectors."""
        return self.bits_as(ir.IntType(LANES)) != 0

    def lane(self, index: int) -> "Value":
        return Value(_builder.get().extract_element(self.ir, INT32(index)))


Index = int | Value


class Span(NamedTuple):
    """`size` places from `start` on."""

    start: Index
    size: Any = LANES


@dataclass(frozen=True)
class Tensor:
    """An array in memory. Indexing gives a part of it, a number, or a vector if the last index is a Span.

    What is read is widened: any float or int8 to float32, and a single int32 to 64 bits.
    """

    pointer: ir.Value
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def at(address: Value, dtype: Any, *shape: int) -> "Tensor":
        pointer = _builder.get().inttoptr(address.ir, POINTER)
        return Tensor(pointer, np.dtype(dtype), (math.prod(shape),), (1,)).reshape(*shape)

    @property
    def address(self) -> Value:
        return Value(_builder.get().ptrtoint(self.pointer, INT))

    def reshape(self, *shape: int) -> "Tensor":
        """Of a tensor with no gaps."""
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape
        return replace(self, shape=shape, strides=tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def window(self, *spans: Span) -> "Tensor":
        """These spans of the first axes."""
        shape = *(span.size for span in spans), *self.shape[len(spans) :]
        return replace(self, pointer=self._place(spans), shape=shape)

    def __getitem__(self, index: Any) -> Any:
        index, builder = _as_tuple(index), _builder.get()
        pointer = self._place(index)
        if len(index) < len(self.shape):
            return Tensor(pointer, self.dtype, self.shape[len(index) :], self.strides[len(index) :])
        kind, mask = self._access(index[-1])
        if mask is None:
            read = builder.load(pointer, typ=kind, align=self.dtype.itemsize)
        else:
            read = call("llvm.masked.load.v16f32.p0", kind, Value(pointer), mask, Value(kind(None))).ir
        wide = FLOATS if isinstance(kind, ir.VectorType) else FLOAT
        match self.dtype.name:
            case "float16":
                read = builder.fpext(read, wide)
            case "int8":
                read = builder.sitofp(read, wide)
            case "int32" | "bool":
                read = builder.sext(read, INT)
        return Value(read)

    def __setitem__(self, index: Any, value: Any) -> None:
        pointer, (kind, mask) = self._place(index := _as_tuple(index)), self._access(index[-1])
        if mask is None:
            _builder.get().store(_as_ir(value, kind), pointer, align=self.dtype.itemsize)
        else:
            call("llvm.masked.store.v16f32.p0", None, Value(_as_ir(value, kind)), Value(pointer), mask)

    def atomic(self, operation: str, index: Any, value: Index) -> Value:
        """Applies LLVM's `add`, `sub` or `xchg` to a 64-bit integer, and returns what was there."""
        return Value(_builder.get().atomic_rmw(operation, self._place(_as_tuple(index)), _as_ir(value, INT), "acq_rel"))

    def acquire(self, index: Any) -> Value:
        return Value(_builder.get().load_atomic(self._place(_as_tuple(index)), "acquire", 8, typ=INT))

    def release(self, index: Any, value: Index) -> None:
        builder = _builder.get()
        store = ir.StoreAtomicInstr(builder.block, _as_ir(value, INT), self._place(_as_tuple(index)), "release", 8)
        builder._insert(store)  # IRBuilder.store_atomic refuses opaque pointers

    def _place(self, index: Sequence[Any]) -> ir.Value:
        starts = (each.start if isinstance(each, Span) else each for each in index)
        offset = sum(start * stride for start, stride in zip(starts, self.strides, strict=False))
        return _builder.get().gep(self.pointer, [_as_ir(offset, INT)], source_etype=self._stored)

    def _access(self, last: Any) -> tuple[ir.Type, Value | None]:
        """The type that is read or written, and which of its lanes, unless it is all."""
        if not isinstance(last, Span):
            return self._stored, None
        is_whole = isinstance(last.size, int) and last.size == LANES
        return ir.VectorType(self._stored, LANES), None if is_whole else Value(INTS(list(range(LANES)))) < last.size

    @property
    def _stored(self) -> ir.Type:
        floats = {"float32": FLOAT, "float16": ir.HalfType()}
        return floats.get(self.dtype.name) or ir.IntType(8 * self.dtype.itemsize)


class Variable:
    """A value that a loop or a branch can change."""

    def __init__(self, first: Any) -> None:
        self._kind = first.ir.type if isinstance(first, Value) else INT
        self._pointer, self.value = _on_stack(self._kind), first

    @property
    def value(self) -> Value:
        return Value(_builder.get().load(self._pointer, typ=self._kind))

    @value.setter
    def value(self, new: Any) -> None:
        _builder.get().store(_as_ir(new, self._kind), self._pointer)


def local(*shape: int, dtype: str = "float32") -> Tensor:
    """Scratch space on the thread's stack, so a few kilobytes at most."""
    pointer = _on_stack(ir.ArrayType(ir.IntType(8), math.prod(shape) * np.dtype(dtype).itemsize))
    return Tensor(pointer, np.dtype(dtype), (math.prod(shape),), (1,)).reshape(*shape)


def static(module: ir.Module, words: Sequence[int]) -> Tensor:
    """64-bit integers that last as long as the process."""
    kind = ir.ArrayType(INT, len(words))
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("static"))
    variable.initializer, variable.linkage, variable.align = kind(list(words)), "internal", 2 * CACHE_LINE
    variable.type = POINTER
    return Tensor(variable, np.dtype("int64"), (len(words),), (1,))


@contextlib.contextmanager
def function(module: ir.Module, name: str, arguments: int) -> Iterator[list[Value]]:
    """Defines a function of 64-bit integers, which also serve as addresses. It returns 0 unless it calls `leave`."""
    defined = ir.Function(module, ir.FunctionType(INT, [INT] * arguments), name)
    defined.attributes.add("nounwind")
    token = _builder.set(ir.IRBuilder(defined.append_basic_block()))
    try:
        yield [Value(argument) for argument in defined.args]
        _builder.get().ret(INT(0))
    finally:
        _builder.reset(token)


def leave(result: Index) -> None:
    builder = _builder.get()
    builder.ret(_as_ir(result, INT))
    builder.position_at_end(builder.append_basic_block())  # for what follows, which is never reached


def address_of(defined: ir.GlobalValue) -> Value:
    return Value(_builder.get().ptrtoint(defined, INT))


def call(callee: str | Value, result: ir.Type | None, *arguments: Any) -> Value:
    """Calls an intrinsic or a C function by its name, or any function by its address."""
    builder, given = _builder.get(), [each.ir if isinstance(each, Value) else INT(each) for each in arguments]
    signature = ir.FunctionType(result or ir.VoidType(), [each.type for each in given])
    if isinstance(callee, Value):
        return Value(builder.call(builder.inttoptr(callee.ir, signature.as_pointer()), given))
    return Value(
        builder.call(builder.module.globals.get(callee) or ir.Function(builder.module, signature, callee), given)
    )


def when(condition: Value) -> contextlib.AbstractContextManager:
    return _builder.get().if_then(condition.ir)


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop."""
    builder = _builder.get()
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(stop: Index, start: Index = 0, step: int = 1) -> Iterator[Value]:
    index = Variable(start)
    for _ in repeat(lambda: index.value < stop):
        yield index.value
        index.value += step


def spans(total: int, size: int = LANES) -> Iterator[Span]:
    """A loop over the whole spans in `total`, and then what is left. Each has a static size."""
    whole = total - total % size
    if whole:
        yield from (Span(start, size) for start in loop(whole, step=size))
    if whole < total:
        yield Span(whole, total - whole)


def where(condition: Value, yes: Any, no: Any) -> Value:
    return Value(_builder.get().select(condition.ir, *_alike(yes, no)))


def minimum(a: Value, b: Any) -> Value:
    """A NaN in `a` is kept, here and in `maximum`."""
    return where(a > b, b, a)


def maximum(a: Value, b: Any) -> Value:
    return where(a < b, b, a)


def vector(x: Any) -> Value:
    return Value(_as_ir(x, FLOATS))


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c` in each lane, rounded once."""
    return call("llvm.fma.v16f32", FLOATS, vector(a), vector(b), vector(c))


def multiply_pairs(a: Value, b: Value) -> Value:
    """Each lane's bits are two 16-bit integers. It gets the sum of their two products."""
    halves, wide = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(INT32, 2 * LANES)
    a, b = (Value(_builder.get().sext(x.bits_as(halves).ir, wide)) for x in (a, b))
    even, odd = ((products := a * b).shuffle(products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return even + odd


def prefetch(address: Value) -> None:
    """Any address will do: a prefetch never faults."""
    pointer, (read, keep, data) = _builder.get().inttoptr(address.ir, POINTER), (Value(INT32(n)) for n in (0, 3, 1))
    call("llvm.prefetch.p0", None, Value(pointer), read, keep, data)


def _on_stack(kind: ir.Type) -> ir.Value:
    builder = _builder.get()
    with builder.goto_entry_block():
        space = builder.alloca(kind)
    space.type, space.align = POINTER, CACHE_LINE
    return space


def _alike(a: Any, b: Any) -> tuple[ir.Value, ir.Value]:
    kinds = [x.ir.type for x in (a, b) if isinstance(x, Value)]
    kind = max(kinds, key=lambda kind: isinstance(kind, ir.VectorType))
    return _as_ir(a, kind), _as_ir(b, kind)


def _as_ir(x: Any, kind: ir.Type) -> ir.Value:
    builder, element = _builder.get(), _element(kind)
    if not isinstance(x, Value):
        return kind(x) if kind == element else kind([element(x)] * LANES)
    if x.ir.type == kind:
        return x.ir
    number = builder.trunc(x.ir, INT32) if element == INT32 else x.ir
    if kind == element:
        return number
    return builder.shuffle_vector(builder.insert_element(kind(None), number, INT32(0)), kind(None), INTS(None))


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _as_tuple(index: Any) -> tuple:
    return index if type(index) is tuple else (index,)
