"""Sharing a kernel's tasks among the cores.

The thread that XLA calls is the leader. Its helpers are borrowed from XLA's own pool, so the two never compete for a
core. They wait a fraction of a millisecond for the next kernel, and then go back to sleep there.

Each worker has a run of consecutive tasks, so that it streams through memory, and when those are done it takes what
the others have left. So a helper that is late delays nobody.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from tidar_jax.ops.cpu.compiler import is_arm, target
from tidar_jax.ops.cpu.language import (
    INT,
    INT32,
    Index,
    Tensor,
    Value,
    Variable,
    address_of,
    call,
    function,
    loop,
    repeat,
    static,
    when,
)

_LINE = 16  # words: two cache lines, since a CPU may fetch them in pairs
_PATIENCE = 12_000  # pauses before an idle helper leaves. An operation of XLA's that wants the pool waits this long
_PAUSES_PER_YIELD = 4096  # sooner would hand the core to any busy neighbour for a whole time slice

# The team's memory has a line for each of these, and then two for each worker.
_BUSY, _DONE, _JOB, _SHARES = range(4)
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

    def release(self) -> None:
        self._memory.release((_BUSY, 0), 0)

    def gather(self, workers: Value, schedule: Callable[[Value, Value], None]) -> None:
        """Calls back each helper that has left. `schedule(function, argument)` starts one."""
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
        for _ in _waiting(idle, lambda: idle.value < _PATIENCE):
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
