"""The H100 decode kernel: interpreted on the CPU, compiled for a card that is not there, and run on one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from h100 import on_h100
from jax.experimental.pallas import mosaic_gpu as plgpu

from tidar_jax.attention import mosaic, xla
from tidar_jax.attention.masks import KeysValues, TreeMask


class Heads(NamedTuple):
    kv_heads: int
    group: int
    head_dim: int


class Inputs(NamedTuple):
    queries: jax.Array
    own: KeysValues
    cache: KeysValues
    mask: TreeMask


MODELS = {"qwen2.5-1.5b": Heads(2, 6, 128), "qwen3-8b": Heads(8, 4, 128), "smollm2-135m": Heads(3, 3, 64)}


def random_tree(random: np.random.Generator, rows: int) -> np.ndarray:
    """Each row sees itself and its ancestors. The rows are shuffled, so the matrix is not triangular."""
    visible = np.eye(rows, dtype=bool)
    for row in range(1, rows):
        visible[row] |= visible[random.integers(row)]
    order = random.permutation(rows)
    return visible[order][:, order]


def random_inputs(heads: Heads, rows: int, lengths: list[int], capacity: int, dtype: str) -> Inputs:
    """Values lie between -1 and 1, and the dead part of the cache is NaN."""
    random = np.random.default_rng(0)
    batch = len(lengths)

    def keys_values(count: int, live: list[int]) -> KeysValues:
        shape = batch, heads.kv_heads, count, heads.head_dim
        dead = np.arange(count)[:, None] >= np.reshape(live, (batch, 1, 1, 1))
        arrays = random.normal(size=shape), random.uniform(-1, 1, shape)
        return KeysValues(*(jnp.asarray(np.where(dead, np.nan, array), dtype) for array in arrays))

    # Large queries sharpen the softmax, so that one wrong key is not lost in the average.
    queries = random.normal(scale=3, size=(batch, heads.kv_heads, heads.group, rows, heads.head_dim))
    mask = TreeMask(jnp.array(lengths), jnp.array([random_tree(random, rows) for _ in lengths]))
    own, cache = keys_values(rows, [rows] * batch), keys_values(capacity, lengths)
    return Inputs(jnp.asarray(queries, dtype), own, cache, mask)


def abstract_inputs(heads: Heads, rows: int, capacity: int, dtype: str = "bfloat16") -> Inputs:
    """Only the shapes, at batch 1."""

    def build() -> Inputs:
        own, cache = (jnp.zeros((1, heads.kv_heads, n, heads.head_dim), dtype) for n in (rows, capacity))
        queries = jnp.zeros((1, heads.kv_heads, heads.group, rows, heads.head_dim), dtype)
        mask = TreeMask(jnp.zeros(1, int), jnp.zeros((1, rows, rows), bool))
        return Inputs(queries, KeysValues(own, own), KeysValues(cache, cache), mask)

    return jax.eval_shape(build)


def interpreted(inputs: Inputs) -> jax.Array:
    params = plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
    return mosaic.attend_tree(*inputs, interpret=params).block_until_ready()


def assert_matches_xla(actual: jax.Array, inputs: Inputs) -> None:
    widened = jax.tree.map(lambda x: x.astype(jnp.float32), inputs[:3])
    expected = jax.jit(xla.attend_tree)(*widened, inputs.mask)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # Rounding costs at most eps/2 in the weights, and eps/4 in a split's output.
    tolerance = 0.75 * float(jnp.finfo(inputs.queries.dtype).eps)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("heads", "rows", "lengths", "capacity", "dtype"),
    [
        pytest.param(Heads(2, 6, 128), 1, [0, 131], 256, "bfloat16", id="one row"),
        pytest.param(Heads(1, 3, 64), 20, [1, 63, 64, 65, 256], 256, "float16", id="lengths at tile edges"),
        pytest.param(Heads(2, 4, 128), 21, [201], 256, "float16", id="two query tiles"),
        pytest.param(Heads(1, 3, 64), 72, [0, 77], 256, "bfloat16", id="two own tiles"),
        pytest.param(Heads(1, 8, 64), 8, [128], 256, "float16", id="no padded queries"),
        pytest.param(Heads(1, 1, 128), 272, [37], 256, "bfloat16", id="widest pass"),
    ],
)
def test_matches_xla(heads: Heads, rows: int, lengths: list[int], capacity: int, dtype: str) -> None:
    inputs = random_inputs(heads, rows, lengths, capacity, dtype)
    assert_matches_xla(interpreted(inputs), inputs)


@pytest.mark.mosaic
@pytest.mark.parametrize("splits", [1, 2])
def test_long_splits_reuse_their_stages(monkeypatch: pytest.MonkeyPatch, splits: int) -> None:
    inputs = random_inputs(Heads(1, 1, 128), 70, [901, 0], 1024, "float16")
    monkeypatch.setattr(mosaic, "MULTIPROCESSORS", 4 * splits)  # Two batch rows of two query tiles.
    assert_matches_xla(interpreted(inputs), inputs)


@pytest.mark.mosaic
def test_scores_beyond_the_range_of_float16() -> None:
    inputs = random_inputs(Heads(1, 4, 64), 6, [100], 256, "float16")
    own, cache = (source.replace(keys=source.keys * 256) for source in (inputs.own, inputs.cache))
    inputs = Inputs(inputs.queries * 256, own, cache, inputs.mask)
    assert_matches_xla(interpreted(inputs), inputs)


@pytest.fixture
def fresh_traces() -> Iterator[None]:
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.mosaic
@pytest.mark.usefixtures("fresh_traces")
def test_a_race_is_an_error(monkeypatch: pytest.MonkeyPatch) -> None:
    """Without its fences the kernel still interprets to the right numbers: only the detector objects."""
    from jax._src.dispatch import runtime_tokens
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state

    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    try:
        with pytest.raises(Exception, match="RACE DETECTED"):
            interpreted(random_inputs(Heads(1, 1, 64), 1, [5], 64, "float16"))
    finally:
        runtime_tokens.clear()  # Or the next interpreted call inherits the error.
        reset_gpu_interpret_mode_state()


@pytest.mark.mosaic
@pytest.mark.parametrize(("rows", "dtype"), [(1, "bfloat16"), (72, "float16"), (272, "bfloat16")])
@pytest.mark.parametrize("model", MODELS)
def test_compiles_for_the_h100(
    monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str], model: str, rows: int, dtype: str
) -> None:
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    inputs = abstract_inputs(MODELS[model], rows, capacity=32768, dtype=dtype)
    compiled = jax.jit(mosaic.attend_tree).lower(*on_h100(inputs)).compile()

    report = "".join(capfd.readouterr())
    assert "for 'sm_90a'" in report
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)) == {"0"}
    assert "Performance Loss" not in report  # How ptxas says that it serialized the wgmmas.

    keys, memory = inputs.cache.keys, compiled.memory_analysis()
    assert memory is not None
    assert memory.temp_size_in_bytes < keys.size * keys.dtype.itemsize / 2
    launches = re.findall(r" (?:fusion|custom-call|copy)\(", str(compiled.as_text()).split("ENTRY")[1])
    # The mask, the packing, the kernel and the merge. XLA leaves the slice out of a very small merge.
    assert len(launches) in ({4, 5} if rows == 1 else {4})


@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("head_dim", "rows", "capacity", "dtype", "message"),
    [
        (64, 4, 256, "float32", "not float32"),
        (96, 4, 256, "bfloat16", "head_dim of 64 or 128, not 96"),
        (64, 4, 100, "bfloat16", "multiple of 64, not 100"),
        (64, 4, 0, "bfloat16", "multiple of 64, not 0"),
        (64, 0, 256, "bfloat16", "non-empty queries"),
    ],
)
def test_rejects_unsupported_inputs(head_dim: int, rows: int, capacity: int, dtype: str, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        mosaic.attend_tree(*abstract_inputs(Heads(1, 2, head_dim), rows, capacity, dtype))


@pytest.mark.mosaic
def test_rejects_inputs_that_disagree() -> None:
    inputs = abstract_inputs(Heads(1, 2, 64), 4, 256)
    other = abstract_inputs(Heads(1, 2, 64), 5, 256, "float16")
    with pytest.raises(ValueError, match="not bfloat16 and float16"):
        mosaic.attend_tree(*inputs._replace(cache=other.cache))
    with pytest.raises(ValueError, match=r"mask.visible of shape \(1, 4, 4\), not \(1, 5, 5\)"):
        mosaic.attend_tree(*inputs._replace(mask=other.mask))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("lengths", [[3001], [0, 1, 64, 777, 4096]], ids=["batch 1", "ragged"])
@pytest.mark.parametrize("rows", [1, 20, 272])
@pytest.mark.parametrize("model", MODELS)
def test_matches_xla_on_a_card(model: str, rows: int, lengths: list[int], dtype: str) -> None:
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs an H100 or H200")
    inputs = random_inputs(MODELS[model], rows, lengths, 4096, dtype)
    first = mosaic.attend_tree(*inputs)
    assert_matches_xla(first, inputs)
    for _ in range(10):  # A race shows as a run that differs.
        np.testing.assert_array_equal(mosaic.attend_tree(*inputs), first)
