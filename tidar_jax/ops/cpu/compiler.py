"""From LLVM IR to machine code in this process, with the code kept on disk for the next one."""

import contextlib
import functools
import hashlib
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding, ir

from tidar_jax.config.folders import cache_folder

_MOST_THREADS = 64
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Unsupported(Exception):
    """The kernels cannot run here."""


class Target(NamedTuple):
    """What the kernels are compiled for. `registers` counts the vectors of 16 lanes that the registers hold."""

    cpu: str
    features: str
    registers: int
    threads: int


@functools.cache
def target() -> Target:
    """This CPU. TIDAR_CPU may say `avx2`, to do without AVX-512, or `neon`, to try Arm on another system than Linux."""
    asked, threads, system = os.environ.get("TIDAR_CPU"), _usable_cores(), platform.system()
    if is_arm() and (system == "Linux" or asked == "neon"):
        return Target("generic", "+neon", 8, threads)
    features: Any = binding.get_host_cpu_features() if system == "Linux" else {}
    if not all(map(features.get, _AVX2)):
        raise Unsupported(f"they need Linux, and AVX2 or 64-bit Arm; this is {system} on {platform.machine()}")
    if asked == "avx2":
        return Target("x86-64-v3", "", 8, threads)
    registers = 32 if all(map(features.get, _AVX512)) else 8
    return Target(binding.get_host_cpu_name(), features.flatten(), registers, threads)


def is_arm() -> bool:
    return platform.machine() in ("aarch64", "arm64")


def fingerprint(*description: object) -> str:
    """Changes with anything that could change the machine code."""
    return hashlib.sha256(repr((description, target(), llvmlite.__version__, _sources())).encode()).hexdigest()[:24]


def load(name: str, build: Callable[[ir.Module], None], **imports: int) -> int:
    """The address of the function `entry` that `build` defines. `name` must be new, and hold a `fingerprint`."""
    code = cached(name, lambda: _compile(build))
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("entry")
    for symbol, address in imports.items():
        library.import_symbol(symbol, address)
    linked = library.link(_jit(), name)
    linked.detach()  # never unloaded, since a compiled program or a helper thread may still run it
    return linked["entry"]


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave before, if that was saved whole."""
    path = cache_folder() / "kernels" / name
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved[:32] == hashlib.sha256(saved[32:]).digest():
            return saved[32:]
    made = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(made).digest() + made)
    return made


def _compile(build: Callable[[ir.Module], None]) -> bytes:
    module, machine = ir.Module(), _machine(target())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    build(module)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # written out already
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


@functools.cache
def _machine(chosen: Target) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    native = binding.Target.from_triple(binding.get_process_triple())
    return native.create_target_machine(chosen.cpu, chosen.features, reloc="pic", codemodel="small")


@functools.cache
def _jit() -> binding.LLJIT:
    return binding.create_lljit_compiler(_machine(target()), use_jit_link=True)


@functools.cache
def _sources() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def _usable_cores() -> int:
    """Those that the process may run on, or fewer if its container's quota says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no file, or "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, max(quota // period, 1))
    return min(cores, _MOST_THREADS)
