"""The kernels that decode on a Hopper GPU, against XLA: in their interpreter, and on a card."""

import contextlib

import interpreters
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import tidar_jax
from benchmarks.cards import CARDS
from tidar_jax.ops import xla
from tidar_jax.ops.xla import Gate, Heads, Linear, LoRA, Norm, Residual, Rotation

INTERPRETED, ON_A_CARD = pytest.mark.mosaic, pytest.mark.gpu


@pytest.fixture
def mosaic(request):
    from tidar_jax.ops import mosaic

    with interpreters.mosaic_interpreter() if request.node.get_closest_marker("mosaic") else contextlib.nullcontext():
        yield mosaic


def projection(finish, batch, rows, inputs, outputs, rank, dtype, head_dim=64):
    random = np.random.default_rng(0)

    def draw(*shape, dtype="float32"):
        return jnp.asarray(
            random.standard_normal(shape, np.float32) * (shape[-1] ** -0.5 if dtype != "float32" else 1), dtype
        )

    is_mask = np.arange(batch * rows).reshape(batch, rows) % 3 == 1
    lora = LoRA(draw(rank, inputs, dtype=dtype), draw(outputs, rank, dtype=dtype), is_mask, 0.5) if rank else None
    linear = Linear(outputs, draw(outputs, inputs, dtype=dtype), draw(outputs) if rank != 16 else None, lora)
    angles, head_norms = draw(batch, rows, head_dim // 2), [Norm(draw(head_dim), 1e-6) if rank else None for _ in "qk"]
    rotation = Rotation(jnp.cos(angles), jnp.sin(angles), None if rank else draw(batch, rows))
    finishes = {
        "gate": Gate(),
        "residual": Residual(draw(batch, rows, outputs)),
        "heads": Heads(rotation, *head_norms, 2),
    }
    norm = None if finish == "residual" else Norm(draw(inputs), 1e-5)
    return draw(batch, rows, inputs), linear, dtype, norm, finishes.get(finish)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("gate", 1, 1, 128, 48, 0, "bfloat16"), marks=INTERPRETED),
        pytest.param(("gate", 2, 35, 64, 32, 8, "float16"), marks=INTERPRETED),
        pytest.param(("residual", 1, 3, 1088, 32, 16, "bfloat16"), marks=INTERPRETED),
        pytest.param(("heads", 2, 2, 64, 320, 0, "float16"), marks=INTERPRETED),
        pytest.param(("heads", 1, 2, 64, 640, 32, "float16", 128), marks=INTERPRETED),
        pytest.param(("gate", 1, 1, 4096, 24576, 0, "bfloat16"), marks=ON_A_CARD),
        pytest.param(("gate", 2, 35, 1536, 17920, 64, "float16"), marks=ON_A_CARD),
        pytest.param(("residual", 1, 64, 12288, 4096, 16, "bfloat16"), marks=ON_A_CARD),
        pytest.param(("residual", 1, 5, 1536, 576, 8, "float16"), marks=ON_A_CARD),
        pytest.param(("heads", 3, 1, 576, 960, 0, "float16"), marks=ON_A_CARD),
        pytest.param(("heads", 1, 128, 4096, 6144, 32, "bfloat16", 128), marks=ON_A_CARD),
        pytest.param((None, 1, 20, 576, 49152, 0, "bfloat16"), marks=ON_A_CARD),
    ],
    ids=str,
)
def test_a_projection_is_xlas(mosaic, case):
    inputs = projection(*case)
    actual, expected = (jax.tree.leaves(jax.jit(ops.project, static_argnums=2)(*inputs)) for ops in (mosaic, xla))
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = float(jnp.finfo(inputs[2]).eps * abs(wanted).max())
        np.testing.assert_allclose(np.float32(got), wanted, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    "head_dim", [pytest.param(64, marks=INTERPRETED), *(pytest.param(n, marks=ON_A_CARD) for n in (64, 128))]
)
def test_only_the_accepted_rows_enter_the_cache(mosaic, head_dim):
    random = np.random.default_rng(0)
    old, new = ([random.normal(size=(3, 2, keys, head_dim)).astype(jnp.bfloat16) for _ in range(2)] for keys in (8, 4))
    rows, length, count = np.int32([[0, 2, 3], [0, 1, 1], [0, 3, 0]]), np.int32([1, 4, 7]), np.int32([3, 0, 2])
    for got, expected, source in zip(
        jax.jit(mosaic.append)(old, new, rows, length, count), map(np.copy, old), new, strict=True
    ):
        expected[0, :, 1:4], expected[2, :, 7] = source[0][:, [0, 2, 3]], source[2, :, 0]
        np.testing.assert_array_equal(got, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [9, 35])
def test_rows_that_fill_no_whole_tile_compile(rows):
    """The interpreter does not know that the copy engine takes rows in eights."""
    from tidar_jax.ops import mosaic

    x, linear, dtype, *rest = projection("gate", 2, rows, 128, 256, 0, "float16")
    program = jax.jit(lambda x, linear, *rest: mosaic.project(x, linear, dtype, *rest))
    assert "mosaic_gpu" in program.lower(*CARDS["h100"].holding((x, linear, *rest))).compile().as_text()


@pytest.mark.gpu
def test_a_loaded_model_gets_these_kernels_and_its_drafts_change_nothing(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "max_position_embeddings": 1024}
    folder, prompts = tiny.write_model(tmp_path, **sizes), ["abc abc ab", "1 + 1 + 1", "a" * 300]
    model, options = tidar_jax.load(folder), {"temperature": 0.3, "top_p": 0.9, "seed": 0, "logprobs": True}
    assert model.transformer.execution.is_exact
    plain = model.generate(prompts, method="ar", batch_size=1, **options)
    drafted = model.generate(prompts, rows=21, **options)
    assert [(each.token_ids, each.logprobs) for each in drafted] == [(each.token_ids, each.logprobs) for each in plain]
    assert sum(each.forwards for each in drafted) < sum(each.forwards for each in plain)
    assert model.score(prompts[0], plain[0].token_ids) == pytest.approx(sum(plain[0].logprobs), rel=0.05)
