"""What mask rows see in training, and what the loss makes of it."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from tiny import K

import tidar_jax
from tidar_jax.config.training import ObjectiveConfig
from tidar_jax.data import batches
from tidar_jax.data.documents import Document
from tidar_jax.decoding.methods import Layout
from tidar_jax.decoding.state import Cache, Draft
from tidar_jax.decoding.step import read_chunk
from tidar_jax.model.transformer import CLEAN
from tidar_jax.model.weights import stack_layers, unstack_layers
from tidar_jax.ops.attention import TreeMask
from tidar_jax.training.losses import LOSSES, FullLoss, sum_in_chunks
from tidar_jax.training.masking import Blocks, Examples, mask_rows
from tidar_jax.training.trainer import Recipe

LENGTH = 16
TOKENS = list(range(10, 10 + LENGTH))


def pack(*documents, length=LENGTH):
    return batches.batch_of(batches.pack([Document.of([], tokens) for tokens in documents], length))


def recipe_for(model, name="full", **config):
    return Recipe(model.transformer.scanned(), LOSSES[name](ObjectiveConfig(**config)), None)


def masks_for(recipe, sequence, key):
    return recipe.loss.masks_for(recipe.model.drafter, sequence, key)


def masks_at(model, batch, starts, first=0):
    blocks = Blocks(jnp.array(starts), jnp.full(len(starts), first), jnp.full(len(starts), K))
    return jax.vmap(lambda sequence: mask_rows(sequence, blocks, LENGTH, model.transformer.drafter))(batch)


def logits_at(model, batch, starts, first=0):
    """Of the clean rows, and of the masks of blocks at `starts`."""
    examples = Examples(batch, masks_at(model, batch, starts, first), *[None] * 4)
    hidden = _hidden_states(model.transformer.scanned(), stack_layers(model.params, model.transformer.config), examples)
    return [np.asarray(model.transformer.logits(model.params, rows[0])) for rows in hidden]


_hidden_states = jax.jit(FullLoss().hidden_states, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def gradients_of(recipe, trained, frozen, batch):
    return recipe.gradients(trained, frozen, recipe.loss.examples(recipe.model, batch, jax.random.key(0)))


@pytest.fixture(scope="module", params=["causal", "bidirectional"])
def model(request, base):
    return tiny.with_drafter(base, dataclasses.replace(tiny.DRAFTER, block_attention=request.param))


def test_the_papers_figure(base):
    model = tiny.with_drafter(base, dataclasses.replace(tiny.DRAFTER, block_attention="bidirectional"))
    masks = jax.tree.map(lambda x: x[0].tolist(), masks_at(model, pack(TOKENS[:10]), [0, 4, 8]))
    assert masks.positions[:12] == list(range(12))
    assert masks.has_target == [False] * 4 + [True] * 6 + [False] * 6
    assert masks.past.stop[:12] == masks.new.start[:12] == [0] * 4 + [4] * 4 + [8] * 4
    assert masks.new.stop[:12] == [4] * 4 + [8] * 4 + [12] * 4


def test_a_block_sees_no_token_from_its_start_on(model):
    starts = [1, 5, 9]
    before = logits_at(model, pack(TOKENS), starts)[1]
    for changed in range(LENGTH):
        after = logits_at(model, pack([*TOKENS[:changed], 3, *TOKENS[changed + 1 :]]), starts)[1]
        moved = (before != after).any(-1)[: len(starts) * K].reshape(-1, K)
        assert moved.tolist() == [[changed < start] * K for start in starts]


@pytest.mark.parametrize("first", [0, 1])
def test_trainings_mask_logits_are_the_decoders(model, first):
    assert_training_and_decoding_agree(model, first)


@pytest.mark.parametrize(
    ("family", "window", "blocks"),
    [
        ("mistral", 2, "bidirectional"),
        pytest.param("gemma3", 7, "causal", marks=pytest.mark.slow),
        pytest.param("gemma4", 7, "causal", marks=pytest.mark.slow),
    ],
)
def test_under_sliding_windows_too(tmp_path, family, window, blocks):
    folder = tiny.write_model(tmp_path, **tiny.WINDOWED[family] | {"sliding_window": window})
    base = tidar_jax.load(folder, dtype="float32", attention="xla")
    assert_training_and_decoding_agree(
        tiny.with_drafter(base, dataclasses.replace(tiny.DRAFTER, block_attention=blocks)), 1
    )


def assert_training_and_decoding_agree(model, first):
    transformer, cached, causal_blocks = model.transformer, 5, model.decoder(rows=2).causal_blocks

    @jax.jit
    def decoders(params):
        cache, _ = read_chunk(params, transformer, Cache.empty(transformer, 1, 32), jnp.array(TOKENS), cached, 8)
        draft = Draft.of_anchor(jnp.int32(0), K)._replace(tokens=jnp.array(TOKENS[cached : cached + K]))
        unfolded = Layout.grid(K, range(first, K)).unfold(draft, cache.length[0], causal_blocks)
        rows, visible = jax.tree.map(lambda x: x[None], unfolded)
        return transformer.logits(
            params, transformer.forward(params, rows, TreeMask(cache.length, visible), cache.layers)[0][0]
        )

    clean, masked = logits_at(model, pack(TOKENS), [cached + 1 + node for node in range(K)], first)
    expected = np.concatenate([clean[cached : cached + K], masked[: K * (K - first)]])
    np.testing.assert_allclose(decoders(model.params), expected, atol=2e-4)


@pytest.mark.parametrize("sizes", [(3, 6), (6, 3)])
def test_packed_documents_do_not_see_each_other(model, sizes):
    first, second = TOKENS[: sizes[0]], TOKENS[-sizes[1] :]
    starts = [2, sizes[0] + 1]
    clean, masked = logits_at(model, pack(first, second), starts)
    other_clean, other_masked = logits_at(model, pack([3] * len(first), second), starts)
    np.testing.assert_array_equal(clean[len(first) : 9], other_clean[len(first) : 9])
    np.testing.assert_array_equal(masked[K : 2 * K], other_masked[K : 2 * K])
    other_clean, other_masked = logits_at(model, pack(first, [3] * len(second)), starts)
    np.testing.assert_array_equal(clean[: len(first)], other_clean[: len(first)])
    np.testing.assert_array_equal(masked[:K], other_masked[:K])
    assert masks_at(model, pack(first, second), starts).has_target[0, :K].sum() == min(K, len(first) - 2)


def test_the_full_loss_is_the_papers(base):
    model = tiny.with_drafter(base, dataclasses.replace(tiny.DRAFTER, drop_first=0, head_width=0))
    recipe, batch, key = recipe_for(model, alpha=0.5), pack([*TOKENS[:6], 0], TOKENS[7:14]), jax.random.key(0)
    metrics = jax.jit(recipe.metrics)(
        stack_layers(model.params, model.transformer.config),
        {},
        jax.jit(recipe.loss.examples, static_argnums=0)(recipe.model, batch, key),
    )

    masks = masks_for(recipe, jax.tree.map(lambda x: jnp.asarray(x[0]), batch), jax.random.split(key, 1)[0])
    clean, masked = map(jax.nn.log_softmax, logits_at(model, batch, masks.past.stop[::K].tolist()))
    # Place 6 holds the same id as the padding, and is a target all the same.
    causal = -np.mean([clean[place - 1, batch.tokens[0, place]] for place in [*range(1, 7), *range(8, 14)]])
    diffusion = -masked[np.arange(LENGTH), batch.tokens[0, masks.index]][masks.has_target].mean()
    np.testing.assert_allclose([metrics["causal_loss"], metrics["diffusion_loss"]], [causal, diffusion], rtol=1e-5)
    np.testing.assert_allclose(metrics["loss"], (0.5 * causal + diffusion) / 1.5, rtol=1e-5)


def test_the_tiling_moves_from_step_to_step(model):
    sequence = jax.tree.map(lambda x: jnp.asarray(x[0]), pack(TOKENS))
    masks = jax.vmap(lambda key: masks_for(recipe_for(model), sequence, key))(jax.random.split(jax.random.key(0), 40))
    assert set(masks.past.stop[:, 0].tolist()) == set(range(K))


def test_sampled_blocks_start_inside_responses(model):
    batch = batches.batch_of(
        batches.pack([Document.of(TOKENS[:5], TOKENS[5:8]), Document.of([5, 6], TOKENS[:4])], LENGTH)
    )
    sequence, recipe = jax.tree.map(lambda x: jnp.asarray(x[0]), batch), recipe_for(model, "adapter", mask_rows=8)
    masks = jax.vmap(lambda key: masks_for(recipe, sequence, key))(jax.random.split(jax.random.key(0), 200))
    assert set(masks.past.stop[masks.has_target].tolist()) == {5, 6, 10, 11, 12}
    assert set(masks.index[masks.has_target].tolist()) == {5, 6, 7, 10, 11, 12, 13}


def test_random_masking_shows_a_token_or_asks_for_it_and_weighs_what_is_left(model):
    sequence, keys = jax.tree.map(lambda x: jnp.asarray(x[0]), pack(TOKENS)), jax.random.split(jax.random.key(0), 2000)
    full, some = (
        jax.vmap(functools.partial(masks_for, recipe_for(model, masking=masking), sequence))(keys)
        for masking in ("full", "random")
    )
    np.testing.assert_array_equal(some.has_target ^ some.is_shown, full.has_target)
    assert 0.3 < some.is_shown.sum() / full.has_target.sum() < 0.45  # t is uniform from 1 / K to 1
    assert (some.has_target * some.importance).sum() == pytest.approx(int(full.has_target.sum()), rel=0.03)
    rows = jax.tree.map(lambda x: x[:1], some).rows(pack(TOKENS))
    np.testing.assert_array_equal(rows.tokens, np.where(rows.slots == CLEAN, rows.positions + TOKENS[0], 0))


def test_block_diffusions_clean_rows_see_their_block_and_its_masks_see_no_label(base):
    model = tiny.with_drafter(base, dataclasses.replace(tiny.DRAFTER, clean_attention="block"))
    starts = [2, 6, 10]
    before, after = (logits_at(model, pack(tokens), starts) for tokens in (TOKENS, [*TOKENS[:8], 3, *TOKENS[9:]]))
    clean_moved, masks_moved = ((one != other).any(-1).tolist() for one, other in zip(before, after, strict=True))
    assert clean_moved == [False] * 6 + [True] * 10
    assert masks_moved[: 3 * K] == [False] * 2 * K + [True] * K


def test_no_targets_give_no_loss_and_no_nan(model):
    params, batch = (
        stack_layers(model.params, model.transformer.config),
        pack(TOKENS)._replace(loss_mask=np.zeros((1, LENGTH), bool)),
    )
    trained = {"drafter": params.pop("drafter")}
    gradients, metrics = gradients_of(recipe_for(model, "adapter", mask_rows=LENGTH), trained, params, batch)
    assert metrics["loss"] == 0
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
def test_micro_batches_give_the_joined_batchs_loss_and_gradient(base):
    model = tiny.with_drafter(base, dataclasses.replace(tiny.DRAFTER, head_width=0))
    batch = jax.tree.map(lambda x: np.repeat(x, 3, axis=0), pack(TOKENS))
    batch = batch._replace(loss_mask=np.arange(LENGTH) >= LENGTH - np.array([[0], [1], [7]]))
    whole, params = recipe_for(model), stack_layers(model.params, model.transformer.config)
    expected = gradients_of(whole, params, {}, batch)
    actual = gradients_of(dataclasses.replace(whole, micro_batch_size=1), params, {}, batch)
    assert expected[1]["diffusion_loss"] > 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=False), actual, expected)


def test_flops_count_only_the_keys_that_rows_see(base):
    model = tiny.with_drafter(base)
    config, batch = model.transformer.config, pack(TOKENS[:6], TOKENS[:10])
    examples = Examples(batch, masks_at(model, batch, [2, 8, 12]), *[None] * 4)
    weights = sum(x.size for x in jax.tree.leaves(model.params["params"]) if x.ndim == 2) - tiny.ROWS * config.width
    own_block = 1 + 2 + 3 + 4
    seen = (21 + 55) + (3 * own_block + K * (2 + 2 + 6)) + 4  # clean rows, masks, and the rows left over
    expected = 6 * weights * 2 * LENGTH + 12 * config.layers * config.heads * config.head_dim * seen
    assert FullLoss().flops(model.transformer, examples) == expected


def test_chunks_give_the_whole_loss_and_gradient():
    weights, hidden, targets = (jax.random.normal(jax.random.key(0), shape) for shape in [(5, 3), (3, 5, 3), (3, 5)])

    def loss(weights, hidden, targets):
        each = jax.nn.logsumexp(hidden @ weights.T, -1)
        return (targets * each).sum(), each

    def scaled(function):
        return jax.value_and_grad(
            lambda *arrays: (3 * function(*arrays)[0], function(*arrays)[1]), (0, 1), has_aux=True
        )

    actual = scaled(lambda *arrays: sum_in_chunks(loss, *arrays, size=4))(weights, hidden, targets)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual, scaled(loss)(weights, hidden, targets)
    )


@pytest.mark.parametrize(("name", "rows"), [("full", 512), ("adapter", 128)])
def test_the_loss_never_holds_all_rows_logits(base, name, rows):
    model = tiny.with_drafter(base)
    transformer = recipe_for(model).model.clone(config=dataclasses.replace(model.transformer.config, vocab_size=5003))
    params = jax.eval_shape(transformer.random_params, jax.random.key(0))
    frozen = {"params": params.pop("params")} if name == "adapter" else {}
    recipe = Recipe(transformer, LOSSES[name](ObjectiveConfig(mask_rows=1024)), None)
    program = gradients_of.lower(recipe, params, frozen, pack(TOKENS, length=1024)).as_text()
    sizes = [np.prod([int(n) for n in shape.split("x")]) for shape in re.findall(r"<([\dx]*5003[\dx]*)x\w+>", program)]
    assert max(sizes) == rows * 5003


def test_stacking_round_trips(model):
    jax.tree.map(
        np.testing.assert_array_equal,
        unstack_layers(stack_layers(model.params, model.transformer.config)),
        model.params,
    )
