"""What a run starts from: the model with a fresh or saved drafter, and its recipe."""

import dataclasses
from pathlib import Path

import jax

from tidar_jax.api import Model
from tidar_jax.config.errors import require
from tidar_jax.config.folders import is_run, local_path
from tidar_jax.config.mesh import MeshConfig
from tidar_jax.config.model import DrafterConfig, ModelConfig
from tidar_jax.config.training import TrainConfig
from tidar_jax.model.transformer import Transformer, fresh_drafter
from tidar_jax.model.weights import as_weights, place
from tidar_jax.ops.device import Execution, choose_execution, training_dtype, trains_in_int16
from tidar_jax.ops.sharding import make_mesh
from tidar_jax.storage.drafter_file import attach
from tidar_jax.storage.hf_config import read_config
from tidar_jax.storage.hub import local_folder
from tidar_jax.storage.open import on_devices, open_model, open_saved, with_bundled_drafter
from tidar_jax.storage.pretrained import Bundle
from tidar_jax.storage.run import CHECKPOINTS
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.text.tokenizer_files import TOKENIZER_FILES
from tidar_jax.training.head_transfer import transferred_head
from tidar_jax.training.losses import LOSSES
from tidar_jax.training.trainer import Loss, Optimizer, Recipe

_SHAPE_FIELDS = ("block_size", "lora_rank", "lora_targets", "head_width", "head_vocab")


def starting_model(config: TrainConfig, dtype: str, revision: str | None = None) -> Bundle:
    """`dtype` is for frozen weights. Whatever is trained is float32. `revision` is the hub's commit of `model`."""
    key, dtype = jax.random.key(config.seed), "float32" if config.trains_base else dtype
    if config.init_from:
        bundle = _saved_model(config, dtype)
    elif config.architecture:
        tokenizer = Tokenizer(_model_folder(config))
        shape = _random_shape(config.architecture, tokenizer)
        bundle = Bundle(shape, jax.jit(lambda key: as_weights(Transformer(shape).random_params(key)))(key), tokenizer)
    else:
        bundle = _base_model(config, dtype, revision)
    require(config.trains_base or bundle.base, "the recipe adapter needs a Hugging Face model as its base")
    _require_room(config, bundle.config)

    drafter, params = config.drafter.over(bundle.drafter or config.default_drafter), bundle.params
    if drafter.clean_attention == "block":  # a clean row then sees its own label
        is_block_diffusion = config.trains_base and config.objective.alpha == config.evaluation.prompts == 0
        needs = "the recipe full, objective.alpha 0 and evaluation.prompts 0"
        require(
            is_block_diffusion and config.objective.masking != "none", f"clean_attention block needs masks, {needs}"
        )
    if bundle.drafter:
        require(not config.head_from, f"head_from is for a new drafter, and {config.model} has one")
        for name in _SHAPE_FIELDS:
            saved, source = getattr(bundle.drafter, name), config.init_from or config.model
            require(getattr(drafter, name) == saved, f"drafter.{name} must stay {saved}, as in {source}")
    else:
        model = Transformer(bundle.config, drafter)
        params = {**params, "drafter": fresh_drafter(model, params["params"], key)}
        if config.head_from:
            donor = with_bundled_drafter(open_model(config.head_from, "bfloat16"))
            params["drafter"] |= place({"head": transferred_head(donor, bundle, drafter)})
    template_args = {**bundle.template_args, **config.template_args}
    return dataclasses.replace(bundle, params=params, drafter=drafter, template_args=template_args)


def starting_shapes(config: TrainConfig) -> tuple[ModelConfig, DrafterConfig]:
    """Those of `starting_model`. Only `init_from` makes this read any weights."""
    if config.init_from:
        bundle = starting_model(config, "bfloat16")
        assert bundle.drafter
        return bundle.config, bundle.drafter
    folder = _model_folder(config)
    shape = _random_shape(config.architecture, Tokenizer(folder)) if config.architecture else read_config(folder)
    _require_room(config, shape)
    return shape, config.drafter.over(config.default_drafter)


def responding_model(config: TrainConfig, revision: str | None = None) -> tuple[Model, Bundle]:
    """The starting model, loaded for writing responses. It is split over this process's share of the run's devices."""
    execution, devices = execution_for(config), jax.local_devices()
    with jax.set_mesh(make_mesh(MeshConfig(tensor=config.mesh.at_most(len(devices))), devices)):
        bundle = starting_model(config, execution.dtype, revision)
        return Model.of(bundle, execution_for(config, bundle.config)), bundle


def recipe_for(config: TrainConfig, model: Transformer, loss: Loss | None = None) -> Recipe:
    usual, optimizer = LOSSES[config.recipe], Optimizer(config.optimizer.for_recipe(config.recipe), config.steps)
    recipe = Recipe(model.scanned(config.remat), loss or usual(config.objective), optimizer, config.micro_batch_size)
    is_same = set(recipe.loss.trains) == set(usual.trains)  # which decides what the checkpoints hold
    require(is_same, f"the recipe {config.recipe} trains {usual.trains}, and this loss {recipe.loss.trains}")
    return recipe


def transformer_for(config: TrainConfig, shape: ModelConfig, drafter: DrafterConfig | None) -> Transformer:
    return Transformer(shape, drafter, execution_for(config, shape))


def execution_for(config: TrainConfig, shape: ModelConfig | None = None) -> Execution:
    execution = choose_execution(training_dtype(config.dtype), config.attention, shape)
    return dataclasses.replace(execution, int16=trains_in_int16(config.dtype))


def _model_folder(config: TrainConfig, revision: str | None = None) -> Path:
    """With the files that describe `model`, and perhaps not yet its weights."""
    path = local_path(config.model)
    is_ours = path.is_file() or is_run(path)
    require(not is_ours, f"model is a Hugging Face folder or id; to start from {path}, give it as init_from")
    return local_folder(config.model, TOKENIZER_FILES, revision)


def _base_model(config: TrainConfig, dtype: str, revision: str | None) -> Bundle:
    """At the hub's commit `revision`, if that can still be had."""
    if _model_folder(config, revision).name != revision:
        return open_model(config.model, dtype)
    bundle = open_model(str(local_folder(config.model, revision=revision)), dtype)
    assert bundle.base
    return dataclasses.replace(bundle, base=dataclasses.replace(bundle.base, name=config.model, revision=revision))


def _saved_model(config: TrainConfig, dtype: str) -> Bundle:
    """A saved adapter goes on `model`, if that is given. A whole model replaces it."""
    path, step = local_path(str(config.init_from)), None
    if path.parent.name == CHECKPOINTS and path.name.isdigit():
        path, step = path.parents[1], int(path.name)
    saved = open_saved(str(path), dtype, step, base=None)
    bundle = saved if isinstance(saved, Bundle) else attach(*saved, dtype, base=config.model or None)
    return on_devices(bundle)


def _random_shape(architecture: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    vocab_size = architecture.vocab_size or tokenizer.vocab_size
    require(vocab_size >= tokenizer.vocab_size, f"architecture.vocab_size must be {tokenizer.vocab_size} or more")
    return dataclasses.replace(architecture, vocab_size=vocab_size)


def _require_room(config: TrainConfig, shape: ModelConfig) -> None:
    length, context = config.data.sequence_length, shape.context
    require(length <= context, f"data.sequence_length is {length}, and the model's context is only {context}")
