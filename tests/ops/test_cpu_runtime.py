"""Around the CPU kernels: XLA's call frame, the threads, the cache on disk, and the way back to XLA."""

import ctypes
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import tidar_jax
from tests.ops.test_cpu_kernels import assert_same_bits, matrix, normal
from tidar_jax.ops import cpu, device
from tidar_jax.ops.cpu import compiler, runtime
from tidar_jax.ops.cpu.projection import Panels
from tidar_jax.ops.xla import Linear

HEADER = re.sub(r"//.*", "", (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text())


def struct(name):
    """The header's struct, laid out by the C compiler's rules."""
    body = re.search(rf"struct XLA_FFI_{name} {{(.*?)}}", HEADER, re.DOTALL)[1]
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1", body)

    def field(kind, name):
        if "*" in kind or kind in ("size_t", "int64_t"):
            return name, ctypes.c_int64
        return name, struct(kind.removeprefix("XLA_FFI_")) if f"struct {kind} {{" in HEADER else ctypes.c_int32

    fields = [field(*line.strip().rsplit(" ", 1)) for line in body.split(";")[:-1]]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def constant(name):
    return int(re.search(rf"XLA_FFI_{name}(?: =)? (\d+)", HEADER)[1])


def test_the_call_frame_is_laid_out_as_in_jaxlibs_header():
    for name, offsets in runtime.OFFSETS.items():
        assert {field: getattr(struct(name), field).offset for field in offsets} == offsets
    for name, arguments in runtime.ARGUMENTS.items():
        laid_out = struct(f"{name}_Args")
        assert [getattr(laid_out, each).offset // 8 for each in arguments] == list(range(2, 2 + len(arguments)))
        assert ctypes.sizeof(laid_out) == 8 * (2 + len(arguments))
    assert {name: constant(name) for name in runtime.CONSTANTS} == runtime.CONSTANTS
    names = {"bool": "PRED", "int8": "S8", "int32": "S32", "uint32": "U32", "float16": "F16", "float32": "F32"}
    assert {dtype: constant(f"DataType_{name}") for dtype, name in names.items()} == runtime.DTYPES
    assert runtime.API_VERSION[0] == constant("API_MAJOR") and runtime.API_VERSION[1] <= constant("API_MINOR")


def test_a_kernel_refuses_a_frame_with_other_buffers_than_it_was_compiled_for():
    x = normal(0, 5)
    (name,) = re.findall(r"tidar_elementwise_\w+", str(jax.make_jaxpr(lambda x: cpu.elementwise("sin", x))(x)))
    run = jax.ffi.ffi_call(name, x)
    np.testing.assert_allclose(run(x), np.sin(x), atol=1e-6)
    for arguments in ([x[:4]], [x[:, None]], [x.view(np.int32)], [x, x]):
        with pytest.raises(Exception, match="other shapes than it was compiled for"):
            run(*arguments).block_until_ready()


@jax.jit
def many_products(x, weight):
    return jax.lax.fori_loop(0, 50, lambda _, x: cpu.project(x, Linear(512, weight), "float32"), x)


def products(seed):
    return np.asarray(many_products(normal(seed, 3, 512), Panels.of(matrix(512, 512, "bfloat16"))))


def test_several_threads_may_call_at_once():
    alone = [products(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert_same_bits(list(pool.map(products, 8 * [*range(6)])), 8 * alone)


def test_the_helpers_use_no_cpu_while_idle():
    products(0)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


@pytest.mark.parametrize("cores", [1, 5, 64])
def test_any_number_of_cores_gives_the_same_bits(cores, tmp_path):
    """XLA's pool, and the team, are made as large as they would be with those cores."""
    script = f"""
import os, sys
os.sched_getaffinity = lambda _: range({cores})
import numpy as np, test_cpu_runtime as here
here.compiler._CPU_QUOTA = here.Path(os.devnull)
assert here.compiler.target().threads == {cores}
np.save(sys.argv[1], here.work_for_many_cores())
"""
    environment = os.environ | {"PJRT_NPROC": str(cores), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, tmp_path / "out.npy"], env=environment, check=True)
    assert_same_bits(np.load(tmp_path / "out.npy"), work_for_many_cores())


def work_for_many_cores():
    from attention_cases import Heads, tree_inputs

    attended = cpu.attend_tree(*tree_inputs(Heads(4, 2, 16), 9, [700, 3], 1024, "float32"))
    denormals = cpu.project(1e-38 * normal(0, 3, 512), Linear(512, Panels.of(matrix(512, 512, "bfloat16"))), "float32")
    return np.concatenate([np.ravel(each) for each in (products(0), attended, denormals)])


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 48), ("400000 100000", 4), ("50000 100000", 1)])
def test_a_containers_quota_limits_the_cores(quota, cores, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(compiler, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)
    assert compiler._usable_cores() == cores


def test_saved_code_is_used_only_if_it_is_whole():
    assert [compiler.cached("example", lambda made=made: made) for made in (b"first", b"second")] == [b"first"] * 2
    path = compiler.cache_folder() / "kernels" / "example"
    path.write_bytes(path.read_bytes()[:-1])
    assert compiler.cached("example", lambda: b"third") == b"third"


@pytest.mark.parametrize("fault", ["cannot be built", "disagree with XLA"])
def test_xla_decodes_in_float32_and_says_so_once_if_the_kernels_fail(
    fault, folder, base, monkeypatch, caplog, tmp_path
):
    def refuse():
        raise compiler.Unsupported(fault)

    normalize = cpu.normalize
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    if fault == "cannot be built":
        monkeypatch.setattr(compiler, "target", refuse)
    else:
        monkeypatch.setattr(cpu, "normalize", lambda *arguments: 1.001 * normalize(*arguments))
    device._cpu_kernels_work.cache_clear()
    try:
        models = [tidar_jax.load(folder) for _ in range(2)]
    finally:
        device._cpu_kernels_work.cache_clear()
    assert [fault in record.getMessage() for record in caplog.records] == [True]
    assert models[1].transformer.execution == base.transformer.execution
    assert (
        models[1].generate([5, 6], method="ar", max_new_tokens=9).token_ids
        == base.generate([5, 6], method="ar", max_new_tokens=9).token_ids
    )
