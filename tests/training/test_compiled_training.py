"""Training, compiled for cards that are not there."""

import dataclasses
import re

import jax
import pytest
import training_programs

from benchmarks.cards import CARDS
from tests.config.test_configs import CONFIGS
from tests.test_bundled import SMOLLM2_1_7B
from tidar_jax.config.mesh import AXES, MeshConfig
from tidar_jax.config.model import QWEN2_5_1_5B, QWEN3_8B, SMOLLM2_135M
from tidar_jax.config.parsing import train_config
from tidar_jax.config.training import DataConfig, DrafterChoices, TrainConfig
from tidar_jax.model.transformer import Transformer
from tidar_jax.ops.device import Execution
from tidar_jax.ops.sharding import make_mesh
from tidar_jax.training import dry_run
from tidar_jax.training.hosts import training_mesh
from tidar_jax.training.setup import recipe_for

SHAPES = {
    "Qwen/Qwen3-8B": QWEN3_8B,
    "Qwen/Qwen3-0.6B": dataclasses.replace(QWEN3_8B, width=1024, mlp_width=3072, layers=28, heads=16, tied=True),
    "Qwen/Qwen2.5-1.5B": QWEN2_5_1_5B,
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMOLLM2_135M,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": SMOLLM2_1_7B,
}
SMALL_VOCAB = 64  # about that of the small experiments' task
USABLE = {"h100": 0.75 * 80e9, "t4": 0.75 * 15e9, "tpu": 15e9}  # JAX takes three quarters of a GPU by default


def run_of(name, execution):
    by_folder = {each.output_dir: each for each in map(train_config, CONFIGS.values())}
    config = first = train_config(CONFIGS[name])
    while first.init_from:
        first = by_folder[first.init_from]
    shape = SHAPES.get(first.model)
    if first.architecture:
        shape = dataclasses.replace(first.architecture, vocab_size=shape.vocab_size if shape else SMALL_VOCAB)
    return config, Transformer(shape, config.drafter.over(first.drafter.over(first.default_drafter)), execution)


def one_card(card):
    return jax.sharding.Mesh([[CARDS[card].devices[:1]]], AXES)


@pytest.mark.cuda
def test_a_full_step_of_1_5b_at_4096_tokens_fits_one_card():
    data = DataConfig(arithmetic_problems=1, sequence_length=4096)
    config = TrainConfig(model="any", recipe="full", drafter=DrafterChoices(block_size=16), data=data, remat=True)
    drafter, execution = config.drafter.over(config.default_drafter), Execution("gpu", "bfloat16", "mosaic")
    run = config, recipe_for(config, Transformer(QWEN2_5_1_5B, drafter, execution))
    with jax.set_mesh(one_card("h100")):
        step, size = dry_run.compile_step(*run), dry_run.measure(*run)
    # Forward twice and backward in two, for each pass.
    assert step.as_text().count('custom_call_target="mosaic_gpu') == 8
    assert size.trained_parameters > 1.5e9
    assert size.total_bytes < 80e9


def in_ci_if(condition):
    """Each config takes a minute or two to compile."""
    return pytest.mark.cuda if condition else pytest.mark.exhaustive


@pytest.mark.parametrize("name", [pytest.param(name, marks=in_ci_if(name == "tiny")) for name in CONFIGS])
def test_the_memory_check_is_within_a_tenth_of_the_compilers_peak_and_the_run_fits(name):
    card, dtype = ("t4", "float32") if name == "qwen3_colab" else ("h100", "bfloat16")
    config, model = run_of(name, Execution("gpu", dtype))
    with jax.set_mesh(training_mesh(config, CARDS[card].devices) or one_card(card)):
        checked = dry_run.measure(config, recipe_for(config, model)).total_bytes
        peaks = training_programs.peaks(training_programs.programs(config, model))
    print(f"{name} on {card}: checked at {checked:,}, compiled {peaks}")
    assert checked == pytest.approx(max(peaks.values()), rel=0.1)
    assert max(peaks.values()) < USABLE["tpu" if name == "qwen3_tpu" else card]


@pytest.mark.parametrize(
    ("name", "card", "dtype"),
    [
        pytest.param("qwen3_gpu", "h100", "bfloat16", marks=in_ci_if(False)),
        pytest.param("qwen3_colab", "t4", "float32", marks=in_ci_if(True)),
    ],
)
def test_the_longest_responses_fit(name, card, dtype):
    with jax.set_mesh(one_card(card)), pytest.MonkeyPatch.context() as patch:
        config, model = run_of(name, Execution("gpu", dtype))
        peaks = training_programs.peaks(training_programs.responding(config, model))
        patch.setattr(dry_run, "compile_step", lambda *_: jax.jit(abs).lower(1).compile())  # which takes a minute
        size = dry_run.measure(config, recipe_for(config, model))
    assert size.weight_bytes + size.response_bytes == pytest.approx(max(peaks.values()), rel=0.2)
    print(f"{name} on {card}: {peaks}")
    assert max(peaks.values()) < USABLE[card]


@in_ci_if(False)
def test_the_tpu_configs_responses_fit_a_host_of_four_chips_beside_the_runs_own_weights():
    (config, model), cards = run_of("qwen3_tpu", Execution("gpu", "bfloat16")), CARDS["h100"].devices
    with jax.set_mesh(training_mesh(config, cards)):
        _, state, frozen, *_ = dry_run.step_arguments(config, recipe_for(config, model))
    with jax.set_mesh(make_mesh(MeshConfig(tensor=config.mesh.at_most(4)), cards)):
        peaks = training_programs.peaks(training_programs.responding(config, model))
    print(peaks, dry_run.bytes_on_device((state.trained, frozen)))
    assert max(peaks.values()) + dry_run.bytes_on_device((state.trained, frozen)) < USABLE["tpu"]


@pytest.mark.slow
def test_every_program_of_the_colab_config_lowers_for_a_tpu():
    config, model = run_of("qwen3_colab", Execution("tpu", "bfloat16"))
    model = model.clone(config=dataclasses.replace(model.config, layers=2))
    for programs in (training_programs.programs, training_programs.responding):
        for name, function, arguments, _ in programs(config, model):
            lowered = function.trace(*arguments).lower(lowering_platforms=("tpu",))
            targets = set(re.findall(r"custom_call @(\w+)", lowered.as_text()))
            assert targets <= {"ApproxTopK", "mhlo"}, name  # no kernel of a CPU or GPU
