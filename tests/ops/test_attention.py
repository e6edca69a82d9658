"""One suite for every backend: outputs and gradients against attention written out in full."""

import contextlib
import functools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import interpreters
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import MODELS, Heads, Inputs, dense, range_inputs, tree_inputs

from tidar_jax.config.errors import InputError
from tidar_jax.config.mesh import MeshConfig
from tidar_jax.config.model import GEMMA3_270M, QWEN3_8B
from tidar_jax.ops import tiling
from tidar_jax.ops.attention import attend_ranges, attend_ranges_in_tiles
from tidar_jax.ops.cpu import range_attention
from tidar_jax.ops.device import attend, choose_kernel
from tidar_jax.ops.sharding import make_mesh
from tidar_jax.ops.tiling import require_supported
from tidar_jax.ops.xla import append

MOSAIC, TRITON = (pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("mosaic", "triton"))
DECODERS = {
    "xla": jax.jit(functools.partial(attend, "xla", "gpu")),
    "cpu": jax.jit(functools.partial(attend, "cpu", "cpu")),
    "mosaic": interpreters.mosaic,
    "triton": interpreters.triton,
}


def dtype_for(backend, dtype):
    """Triton's interpreter has no bfloat16."""
    return "float32" if backend.startswith(("xla", "cpu")) else "float16" if backend == "triton" else dtype


def for_backend(backend, inputs):
    """XLA's own `append` keeps a cache's values finite, so there the dead ones are only huge."""
    values = np.where(np.isnan(inputs.past.values), np.array(6e4, inputs.queries.dtype), inputs.past.values)
    return inputs._replace(past=inputs.past.replace(values=values)) if backend == "xla" else inputs


def shallow(inputs):
    return inputs._replace(mask=inputs.mask.replace(is_shallow=True))


def assert_output(actual, inputs):
    expected = jax.jit(dense)(*inputs)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # Rounding costs at most eps/2 in the weights, and eps/4 in the output.
    tolerance = max(0.75 * float(jnp.finfo(inputs.queries.dtype).eps), 1e-5)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(attention, inputs):
    output, backward = jax.vjp(lambda *arrays: attention(*arrays, inputs.mask), *inputs[:3])
    return output, backward(jnp.round(8 * jnp.sin(jnp.arange(output.size) % 1009.0)).reshape(output.shape) / 8)


def assert_gradients(actual, inputs):
    assert_output(actual[0], inputs)
    tolerance = max(2 * float(jnp.finfo(inputs.queries.dtype).eps), 1e-5)
    for got, expected in zip(*map(jax.tree.leaves, (actual[1], with_gradients(dense, inputs)[1])), strict=True):
        assert got.dtype == inputs.queries.dtype
        got, expected = np.float32(got), np.float32(expected)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize("backend", ["xla", "cpu", MOSAIC, TRITON])
@pytest.mark.parametrize(
    ("heads", "rows", "lengths", "capacity", "dtype", "causal"),
    [
        pytest.param(Heads(2, 6, 128), 1, [0, 131], 256, "bfloat16", False, id="one row"),
        pytest.param(Heads(1, 3, 64), 20, [1, 63, 64, 65, 256], 256, "float16", False, id="lengths at tile edges"),
        pytest.param(Heads(2, 2, 128), 72, [77], 128, "float16", False, id="several tiles of rows"),
        pytest.param(Heads(1, 1, 64), 192, [0, 37], 64, "bfloat16", True, id="prefill"),
    ],
)
def test_decoding(backend, heads, rows, lengths, capacity, dtype, causal):
    inputs = for_backend(backend, tree_inputs(heads, rows, lengths, capacity, dtype_for(backend, dtype), causal))
    assert_output(DECODERS[backend](*inputs), inputs)


@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("heads", "rows", "lengths", "capacity"),
    [
        (Heads(2, 2, 128), 1, [0, 131], 256),
        (Heads(1, 1, 64), 9, [20, 64, 256], 256),
        (Heads(1, 1, 64), 2, [2100], 2112),
    ],
)
def test_shallow_trees(heads, rows, lengths, capacity):
    inputs = shallow(tree_inputs(heads, rows, lengths, capacity, "float16"))
    assert_output(interpreters.mosaic(*inputs), inputs)


@pytest.mark.parametrize("backend", ["xla", "cpu", MOSAIC, TRITON])
@pytest.mark.parametrize(
    ("rows", "lengths", "window", "causal"),
    [(20, [1, 190], 3, False), (9, [99, 256], 100, False), (70, [140], 40, True)],
)
def test_a_sliding_window_reads_nothing_far_before_it(backend, rows, lengths, window, causal):
    inputs = tree_inputs(Heads(1, 2, 64), rows, lengths, 256, dtype_for(backend, "float16"), causal, window)
    inputs = for_backend(backend, inputs)
    far = np.arange(256)[:, None] < (np.reshape(lengths, (-1, 1, 1, 1)) - window - 32) // 64 * 64
    spoilt = inputs._replace(past=jax.tree.map(lambda x: np.where(far, np.array(np.nan, x.dtype), x), inputs.past))
    assert_output(DECODERS[backend](*(spoilt if causal else shallow(spoilt))), inputs)


@pytest.mark.parametrize(("rows", "lengths"), [(1, [2048]), (5, [0, 1023, 1025, 2304]), (40, [1100]), (2, [900])])
@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_a_long_cache(backend, rows, lengths):
    inputs = for_backend(backend, tree_inputs(Heads(2, 3, 16), rows, lengths, 2304, "float32"))
    assert_output(DECODERS[backend](*inputs), inputs)


def test_a_value_that_overflowed_spoils_its_own_request_and_not_the_next():
    queries, new, cache, mask = for_backend("xla", tree_inputs(Heads(1, 2, 8), 1, [5], 16, "float32"))
    spoilt = new.replace(values=np.where(np.arange(8) == 3, np.inf, new.values))
    (cache,) = append((jax.device_put(cache),), (spoilt,), np.int32([[0]]), mask.length, np.int32([1]))
    assert np.isnan(DECODERS["xla"](queries, new, cache, mask.replace(length=np.int32([6])))).all()
    assert_output(DECODERS["xla"](queries, new, cache, mask), Inputs(queries, new, cache, mask))


@pytest.mark.parametrize("backend", [MOSAIC, TRITON])
@pytest.mark.parametrize("count", [1, 2])
def test_long_splits(backend, count, monkeypatch):
    monkeypatch.setattr(tiling, "MULTIPROCESSORS", 4 * count)  # two batch rows of two query tiles
    inputs = tree_inputs(Heads(1, 1, 128), 70, [901, 0], 1024, "float16")
    assert_output(DECODERS[backend](*inputs), inputs)


@pytest.mark.parametrize("backend", ["xla", MOSAIC, TRITON])
def test_scores_beyond_the_range_of_float16(backend):
    inputs = for_backend(backend, tree_inputs(Heads(1, 4, 64), 6, [100], 128, "float16"))
    new, cache = (source.replace(keys=source.keys * 256) for source in (inputs.new, inputs.past))
    inputs = inputs._replace(queries=inputs.queries * 256, new=new, past=cache)
    assert_output(DECODERS[backend](*inputs), inputs)


@pytest.mark.parametrize("backend", ["xla", "xla for CPUs", MOSAIC])
@pytest.mark.parametrize(
    ("heads", "layout", "batch", "length", "dtype"),
    [
        (Heads(1, 1, 64), "documents", 2, 601, "float16"),
        (Heads(1, 1, 128), "tiled", 1, 259, "bfloat16"),
        (Heads(2, 2, 64), "sampled", 1, 101, "float16"),
        (Heads(1, 2, 128), "any", 1, 128, "float16"),
    ],
)
def test_training(backend, heads, layout, batch, length, dtype):
    inputs = range_inputs(heads, layout, batch, length, dtype_for(backend, dtype))
    attention = attend_ranges_in_tiles if backend == "xla for CPUs" else functools.partial(attend, backend, "gpu")
    with interpreters.mosaic_interpreter() if backend == "mosaic" else contextlib.nullcontext():
        actual = jax.block_until_ready(with_gradients(attention, inputs))
    assert_gradients(actual, inputs)


@pytest.mark.parametrize(
    ("heads", "layout", "batch", "length"),
    [(Heads(1, 1, 16), "documents", 2, 101), (Heads(2, 3, 32), "sampled", 1, 75), (Heads(1, 2, 16), "any", 2, 32)],
)
def test_training_on_the_cpu_kernel(heads, layout, batch, length):
    inputs = range_inputs(heads, layout, batch, length, "float32")
    assert_gradients(with_gradients(range_attention.attend_ranges, inputs), inputs)


def compare_on_a_mesh():
    """The batch and the heads that the mesh divides, and then those that it does not."""
    with jax.set_mesh(make_mesh(MeshConfig(fsdp=2, tensor=2))):
        for batch, kv_heads in (2, 4), (1, 3):
            inputs = range_inputs(Heads(kv_heads, 2, 8), "tiled", batch, 300, "float32")
            assert_gradients(with_gradients(functools.partial(attend, "xla", "cpu"), inputs), inputs)


@pytest.mark.slow
def test_splitting_over_a_mesh_keeps_outputs_and_gradients(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(compare_on_a_mesh).result()


def test_xla_trains_without_the_whole_score_matrix():
    heads, length = Heads(1, 1, 8), 4096
    program = with_gradients.lower(attend_ranges, range_inputs(heads, "tiled", 1, length, "float32")).as_text()
    sizes = [np.prod([int(n) for n in shape.split("x")]) for shape in re.findall(r"tensor<([\dx]+)x\w+>", program)]
    assert length < max(sizes) <= length * length / 8


def test_hidden_tiles_of_a_prefill_are_not_counted():
    mask = tree_inputs(Heads(1, 2, 8), 192, [0], 64, "float32", causal=True).mask
    assert tiling.tile_mask(mask, group=2, capacity=64).new_tiles.tolist() == [[1, 2, 3, 1, 2, 3]]


@pytest.mark.parametrize(
    ("backend", "dtype", "capability", "message"),
    [
        ("mosaic", "bfloat16", 8.9, "needs a Hopper GPU"),
        ("mosaic", "float32", 9, "needs the dtype bfloat16 or float16"),
        ("triton", "float16", 7.5, "from Ampere on"),
        ("mosaic", "bfloat16", 9, "needs heads of size 64 or 128, and this model has 256|needs jax 0.11.2"),
        ("flash", "bfloat16", 9, "must be one of"),
    ],
)
def test_a_named_backend_never_falls_back(backend, dtype, capability, message):
    with pytest.raises(InputError, match=message):
        choose_kernel(backend, dtype, capability, GEMMA3_270M)


def test_auto_takes_the_kernels_only_where_they_have_won():
    on_hopper = "mosaic" if jax.__version_info__ >= (0, 11, 2) else "xla"
    assert choose_kernel("auto", "bfloat16", 9, QWEN3_8B) == on_hopper
    others = ("float32", 9, QWEN3_8B), ("bfloat16", 8, QWEN3_8B), ("bfloat16", 9, GEMMA3_270M), ("bfloat16", 9, None)
    assert {choose_kernel("auto", *case) for case in others} == {"xla"}


def test_triton_does_not_train():
    with pytest.raises(InputError, match="only decodes"):
        attend("triton", "gpu", *range_inputs(Heads(1, 1, 64), "documents", 1, 8, "float16"))


def test_kernels_refuse_what_they_would_misread():
    def inputs(head_dim=64, rows=4, dtype="bfloat16"):
        return tree_inputs(Heads(1, 2, head_dim), rows, [3], 64, dtype)

    require_supported(*inputs())
    for bad, message in [
        (inputs(dtype="float32"), "not float32"),
        (inputs(head_dim=96), "head_dim of 64 or 128, not 96"),
        (inputs(rows=0), "non-empty queries"),
        (inputs()._replace(past=inputs(dtype="float16").past), "not bfloat16 and float16"),
        (inputs()._replace(mask=inputs(rows=5).mask), r"mask.visible of \(1, 4, 4\), not \(1, 5, 5\)"),
    ]:
        with pytest.raises(InputError, match=message):
            require_supported(*bad)


def on_this_card(backend):
    try:
        kernel = choose_kernel(backend, "bfloat16", float(getattr(jax.devices()[0], "compute_capability", 0)), None)
    except InputError as error:
        pytest.skip(str(error))
    return functools.partial(attend, kernel, jax.default_backend())


def repeated(run):
    """A race shows as a run that differs."""
    first = run()
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, run(), first)
    return first


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("rows", "lengths", "dtype", "window"),
    [
        (1, [3001], "bfloat16", None),
        (20, [0, 1, 64, 777, 4096], "float16", None),
        (272, [1024], "bfloat16", None),
        (1024, [129], "bfloat16", None),
        (64, [100, 3001], "bfloat16", 700),
    ],
)
def test_decoding_on_a_card(backend, model, rows, lengths, dtype, window):
    run = jax.jit(on_this_card(backend))
    inputs = jax.device_put(tree_inputs(MODELS[model], rows, lengths, 4096, dtype, rows == 1024, window))
    assert_output(repeated(lambda: run(*inputs)), inputs)
    if backend == "mosaic" and rows < 1024:
        assert_output(repeated(lambda: run(*shallow(inputs))), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["mosaic"])
@pytest.mark.parametrize("model", ["135M", "1.5B"])
@pytest.mark.parametrize(
    ("layout", "length", "dtype"),
    [
        ("documents", 2001, "float16"),
        ("tiled", 4096, "bfloat16"),
        ("sampled", 2001, "bfloat16"),
        ("any", 777, "float16"),
    ],
)
def test_training_on_a_card(backend, model, layout, length, dtype):
    attention = on_this_card(backend)
    inputs = jax.device_put(range_inputs(MODELS[model], layout, 2, length, dtype))
    assert_gradients(repeated(lambda: with_gradients(attention, inputs)), inputs)
