"""Which operations run on the device at hand, and in which dtype. A kernel that is named never falls back."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import logging
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tidar_jax.config.decoding import AttentionBackend, DType, WeightDType
from tidar_jax.config.errors import InputError, require, require_choice
from tidar_jax.config.model import ModelConfig
from tidar_jax.config.training import TrainingDType
from tidar_jax.ops import mixed_precision
from tidar_jax.ops.attention import (
    TILE,
    KeysValues,
    Mask,
    RangeMask,
    TreeMask,
    attend_ranges,
    attend_ranges_in_tiles,
    attend_tree,
)
from tidar_jax.ops.compilation_cache import kept_compilations
from tidar_jax.ops.sharding import has_mesh, on_each_device
from tidar_jax.ops.tiling import HEAD_DIMS
from tidar_jax.ops.xla import Finish, Gate, Heads, Linear, LoRA, Matrix, Norm, Residual, Rotation

Kernel = Literal["xla", "cpu", "mosaic", "hopper", "turing", "triton"]


def choose_kernel(backend: AttentionBackend, dtype: str, cuda_capability: float, shape: ModelConfig | None) -> Kernel:
    """`auto` takes a kernel only where it has passed and won on a card. `dtype` is that of queries and keys."""
    require_choice("attention", backend, AttentionBackend)
    if backend == "auto":
        with contextlib.suppress(InputError):
            if shape and not has_mesh():
                return choose_kernel("mosaic", dtype, cuda_capability, shape)
    if backend == "auto" or backend == "xla":
        return "xla"
    needs, kind = f"attention {backend} needs", jax.local_devices()[0].device_kind
    require(dtype != "float32", f"{needs} the dtype bfloat16 or float16")
    if backend == "mosaic":
        require(cuda_capability == 9, f"{needs} a Hopper GPU (H100, H200), and this is {kind}")
        require(jax.__version_info__ >= (0, 11, 2), f"{needs} jax 0.11.2 or newer, not {jax.__version__}")
    else:
        require(cuda_capability >= 8, f"{needs} an NVIDIA GPU from Ampere on (A100, L4), and this is {kind}")
        require(importlib.util.find_spec("jax_triton"), f"{needs} the extra tidar-jax[triton]")
    for layer in shape.each_layer if shape else ():
        require(layer.head_dim in HEAD_DIMS, f"{needs} heads of size 64 or 128, and this model has {layer.head_dim}")
    return backend


def attend(
    kernel: Kernel,
    platform: str,
    queries: Float[Array, "batch kv_heads group rows head_dim"],
    new: KeysValues,
    past: KeysValues | None,
    mask: Mask,
) -> Float[Array, "batch kv_heads group rows head_dim"]:
    trains = isinstance(mask, RangeMask)
    require(not (trains and kernel == "triton"), "attention triton only decodes; train with xla or mosaic")
    attention: Callable[..., Array] = attend_ranges
    if kernel in ("mosaic", "hopper", "triton"):  # imported late, since they need more than the rest does
        module = importlib.import_module("tidar_jax.ops.triton" if kernel == "triton" else "tidar_jax.ops.mosaic")
        attention = functools.partial(on_each_device, module.attend_ranges if trains else module.attend_tree)
    elif not trains:
        attention = importlib.import_module("tidar_jax.ops.cpu").attend_tree if kernel == "cpu" else attend_tree
    elif platform == "cpu" and (past or new).keys.shape[2] > TILE:
        # On an accelerator, a loop whose length depends on data would wait for the host.
        attention = functools.partial(on_each_device, attend_ranges_in_tiles)
    return attention(queries, new, past, mask)


_MANY_ROWS = 96  # with fewer, a kernel for training attention is not worth compiling
_OPS = {"cpu": "cpu", "hopper": "mosaic", "turing": "turing"}


@dataclass(frozen=True)
class Execution:
    """How the model runs, as opposed to what it computes.

    Attributes:
        dtype: Of the weights in a matmul. Sums, norms, softmax and the residual stream are float32 regardless.
        attention: The kernel. `cpu` and `hopper` bring kernels for the other operations too, which only decode.
        scan: Layers are stacked and scanned, which compiles fast but copies weights: for training only.
        remat: The backward pass recomputes each scanned layer.
        int16: Under `scan`, large matmuls round their float32 operands to 16-bit integers, and attention has a kernel.
    """

    platform: str = "cpu"
    dtype: DType = "float32"
    attention: Kernel = "xla"
    scan: bool = False
    remat: bool = False
    int16: bool = False

    @property
    def is_exact(self) -> bool:
        """If so, a token's logits are the same bits in any pass."""
        return self.attention in ("cpu", "hopper")

    @property
    def on_cpu_kernels(self) -> bool:
        return self.attention == "cpu"

    @property
    def on_accelerator(self) -> bool:
        """If so, arithmetic is cheap and launches are not, and each turn of a loop waits for the host."""
        return self.platform != "cpu"

    @property
    def joins_lora(self) -> bool:
        """Whether one matmul takes a weight together with its LoRA's first matrix."""
        return not self.is_exact and not has_mesh()

    @property
    def ops(self) -> Any:
        return importlib.import_module(f"tidar_jax.ops.{_OPS.get(self.attention, 'xla')}")

    @property
    def activation_dtype(self) -> DType:
        """Of a matmul's input, attention and the cache."""
        return self.dtype if self.on_accelerator else "float32"

    def project(
        self, x: Float[Array, "*rows inputs"], linear: Linear, norm: Norm | None = None, finish: Finish | None = None
    ) -> Any:
        """`finish(linear(norm(x)))`, as float32."""
        ops = mixed_precision if self.scan and self.activation_dtype == "bfloat16" else self.ops
        if self.scan and self.int16:
            ops = importlib.import_module("tidar_jax.ops.cpu.int16")
        return ops.project(x, linear, self.activation_dtype, norm, finish)

    def attend(
        self, queries: Float[Array, "batch heads rows head_dim"], new: KeysValues, past: KeysValues | None, mask: Mask
    ) -> tuple[Float[Array, "batch rows heads*head_dim"], KeysValues]:
        """Also returns `new` as a cache would hold it."""
        batch, kv_heads, rows, head_dim = new.keys.shape
        queries, new = jax.tree.map(lambda x: x.astype(self.activation_dtype), (queries, new))
        if isinstance(mask, TreeMask) and self.on_accelerator and rows > 1:
            new = jax.lax.optimization_barrier(new)  # or each whole projection lives until the cache is written
        attention: Any = functools.partial(attend, self.attention, self.platform)
        if self.scan and self.int16 and isinstance(mask, RangeMask) and head_dim % 16 == 0 and rows >= _MANY_ROWS:
            attention = importlib.import_module("tidar_jax.ops.cpu.range_attention").attend_ranges
        attended = attention(queries.reshape(batch, kv_heads, -1, rows, head_dim), new, past, mask)
        return jnp.moveaxis(attended, 3, 1).reshape(batch, rows, -1), new

    def for_prefill(self) -> "Execution":
        """Hundreds of rows wait for arithmetic, at which XLA's matmuls beat our GPU kernels."""
        return dataclasses.replace(self, attention="mosaic") if self.attention == "hopper" else self

    def small_matmul(self, x: Float[Array, "*rows inputs"], weight: Matrix) -> Float[Array, "*rows outputs"]:
        """On a GPU it is left to XLA, which can fuse it with its neighbours."""
        return (dataclasses.replace(self, attention="xla") if self.attention == "hopper" else self).matmul(x, weight)

    def matmul(self, x: Float[Array, "*rows inputs"], weight: Matrix) -> Float[Array, "*rows outputs"]:
        """`x @ weight.T`, as float32."""
        return self.project(x, Linear(weight.shape[0], weight))

    def look_up(self, table: Matrix, tokens: Int[Array, " *rows"]) -> Float[Array, "*rows width"]:
        """Rows of an embedding, as float32."""
        return self.ops.look_up(table, tokens)


@contextlib.contextmanager
def running_on(mesh: Mesh | None) -> Iterator[None]:
    """Around each call that a user makes. It leaves JAX's settings as it found them."""
    with jax.set_mesh(mesh), kept_compilations():
        yield


def choose_execution(
    dtype: DType | None = None,
    attention: AttentionBackend = "auto",
    shape: ModelConfig | None = None,
    device: Any = None,
) -> Execution:
    """For plain weights, as in training.

    Args:
        shape: The model's. Until it is known, `auto` takes no GPU kernel.
        device: One like those that will run it, and by default the first.
    """
    device = device or jax.local_devices()[0]
    dtype = dtype or _fastest_dtype(device)
    require_choice("dtype", dtype, DType)
    return Execution(device.platform, dtype, choose_kernel(attention, dtype, _cuda_capability(device), shape))


def decoding_execution(
    weights: WeightDType | None = None,
    attention: AttentionBackend = "auto",
    shape: ModelConfig | None = None,
    device: Any = None,
) -> Execution:
    """For packed weights. Our kernels for the other operations come with attention's, on one device."""
    device, dtype = device or jax.local_devices()[0], None if weights == "int8" else weights
    if device.platform == "cpu" and attention == "auto" and not has_mesh() and _cpu_kernels_work():
        return dataclasses.replace(choose_execution(dtype or "bfloat16"), attention="cpu")
    if weights == "int8" and attention == "auto":
        attention = "xla"  # our GPU matmul takes only 16 bits
    execution = choose_execution(dtype, attention, shape, device)
    if execution.attention == "mosaic" and not has_mesh():
        return dataclasses.replace(execution, attention="hopper")
    return dataclasses.replace(execution, attention="turing") if _is_before_ampere(device) else execution


def training_dtype(chosen: TrainingDType | None) -> DType:
    """bfloat16 only where the hardware multiplies it."""
    if jax.default_backend() == "cpu" or chosen == "int16":
        return "float32"
    return chosen or ("bfloat16" if _fastest_dtype(jax.local_devices()[0]) == "bfloat16" else "float32")


def trains_in_int16(chosen: TrainingDType | None) -> bool:
    """By default, wherever that is faster."""
    if chosen not in (None, "int16"):
        return False
    is_alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    can = is_alone and platform.machine() == "x86_64" and _cpu_kernels_work()
    require(can or not chosen, "dtype int16 needs a single x86 CPU device, on which the CPU kernels run")
    return can


def require_memory(needed: int, job: str, settings: str) -> None:
    """Ahead of time, since a host that runs out of memory kills the process without a word."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    sizes = f"needs {needed / 1e9:,.1f} GB, and the device has {limit / 1e9:,.1f} GB"
    require(needed <= limit, f"{job} {sizes}; lower {settings}")


def describe_device() -> str:
    device = jax.local_devices()[0]
    name = f"{psutil.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return f"{name}, jax {jax.__version__}"


def identify_device(execution: Execution) -> str:
    """Changes with whatever makes a pass faster or slower."""
    return execution.ops.fingerprint(describe_device()) if execution.on_cpu_kernels else describe_device()


def usual_rows(execution: Execution) -> int:
    """About how many rows a pass can have for little more than the time of one."""
    if execution.on_cpu_kernels:
        return 8 if execution.ops.target().registers > 8 else 6
    return 64 if execution.on_accelerator else 4


@functools.cache
def _cpu_kernels_work() -> bool:
    try:
        from tidar_jax.ops.cpu import compiler

        # A pass is remembered until the kernels, the CPU or JAX change.
        compiler.cached(f"trial_{compiler.fingerprint(jax.__version__)}", _try_cpu_kernels)
    except Exception as error:  # whatever went wrong, XLA can still decode
        message = "The CPU kernels cannot be used, so XLA decodes in float32, several times slower: %s"
        logging.getLogger("tidar_jax").warning(message, error)
        return False
    return True


def _fastest_dtype(device: Any) -> DType:
    """For XLA."""
    return "float32" if device.platform == "cpu" else "float16" if _is_before_ampere(device) else "bfloat16"


def _is_before_ampere(device: Any) -> bool:
    return 0 < _cuda_capability(device) < 8


def _cuda_capability(device: Any) -> float:
    """0 for a device that is not NVIDIA's. AMD's have a name such as gfx942 here."""
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if capability[:1].isdigit() else 0.0


def _try_cpu_kernels() -> bytes:
    """On their first use on a machine, each kind of operation must come out as it does in XLA."""
    kernels, random = Execution("cpu", "bfloat16", "cpu"), np.random.default_rng(0)

    def draw(*shape: int) -> Any:
        return np.float32((shape[-1] ** -0.5 * random.standard_normal(shape)).astype("bfloat16"))

    def chain(execution: Execution, matrices: list[Any]) -> Array:
        table, qkv, gate_up, lora_down, lora_up, down = matrices
        x, lora = (
            execution.look_up(table, jnp.array([[3, 20]])),
            LoRA(lora_down, lora_up, jnp.array([[False, True]]), 3.0),
        )
        queries, *new = execution.project(x, Linear(128, qkv), norm, heads)
        attended, _ = execution.attend(queries, KeysValues(*new), past, mask)
        gated = execution.project(attended, Linear(1024, gate_up, lora=lora), norm, Gate())
        return execution.ops.normalize(execution.project(gated, Linear(64, down), None, Residual(x)), norm)

    norm, heads = Norm(1 + draw(64), 1e-5), Heads(Rotation(draw(1, 2, 16), draw(1, 2, 16)), None, None, 1)
    past, mask = KeysValues(*draw(2, 1, 1, 40, 32)), TreeMask(np.int32([40]), np.tri(2, dtype=bool)[None])  # type: ignore[arg-type]
    plain = [draw(*shape) for shape in ((32, 64), (128, 64), (1024, 64), (4, 64), (1024, 4), (64, 512))]
    packed = [kernels.ops.Panels.of(matrix.astype("bfloat16")) for matrix in plain]
    expected, actual = (jax.jit(chain, static_argnums=0)(*case) for case in ((Execution(), plain), (kernels, packed)))
    if not np.allclose(actual, expected, rtol=0, atol=1e-5):
        raise RuntimeError("they disagree with XLA")
    return b"passed"
