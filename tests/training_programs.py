"""Every large program of a run, as shapes. On a compile-only mesh, the compiler then says what each needs."""

import jax
import jax.numpy as jnp

from tidar_jax.decoding.drafters import MaskDrafter
from tidar_jax.decoding.methods import Adaptive, Plain
from tidar_jax.decoding.state import Cache, DecodeConfig, State
from tidar_jax.decoding.step import advance, capacity_for, chunk_for, read_tokens
from tidar_jax.model import weights
from tidar_jax.model.weights import shapes_on_mesh, unstack_layers
from tidar_jax.ops.device import usual_rows
from tidar_jax.training.dry_run import step_arguments
from tidar_jax.training.setup import recipe_for
from tidar_jax.training.trainer import evaluation_step, train_step


def programs(config, model):
    """For each: its name, the function and its arguments, and all that the devices hold when it is called."""
    recipe, state, frozen, batch, key = arguments = step_arguments(config, recipe_for(config, model))
    stacks = frozen | state.trained
    layers = shapes_on_mesh(jax.eval_shape(unstack_layers, stacks))
    for group in weights.groups(layers):
        yield "loading", weights.stack, (group, model.config), layers
    yield "step", train_step, arguments, (state, frozen, batch)
    if not config.evaluation.held_out:
        return
    yield "held-out losses", evaluation_step, (recipe, state.trained, frozen, batch, key), (state, frozen, batch)
    if config.evaluation.prompts:
        for group in weights.groups(stacks):
            yield "unstacking", weights.unstack, (group,), (state, frozen)
        longest = config.data.sequence_length, config.evaluation.new_tokens
        for name, function, given, held in decoding(model, layers, "adaptive", 1, *longest):
            yield name, function, given, (held, state.optimizer)


def responding(config, model):
    """The same for writing responses to the longest prompts that the data may have."""
    _, state, frozen, *_ = step_arguments(config, recipe_for(config, model))
    layers, data = shapes_on_mesh(jax.eval_shape(unstack_layers, frozen | state.trained)), config.data
    return decoding(model, layers, "ar", data.response_batch_size, data.sequence_length, data.response_tokens)


def decoding(model, params, method, batch, prompt, new_tokens):
    masks, drafter = model.drafter, MaskDrafter(uses_head=bool(model.drafter.head_width))
    method = Plain() if method == "ar" else Adaptive((1, usual_rows(model.execution)), masks.block_size, 1)
    decoder, budgets = DecodeConfig(model, model.config.vocab_size, (0,), method, drafter), method.budgets
    capacity = capacity_for(model, prompt + new_tokens, batch)

    def build():
        state = State.idle(decoder, batch, capacity).with_cache()
        return state, Cache.empty(model, 1, capacity), jnp.zeros(capacity, jnp.int32), jnp.int32(1)

    state, cache, tokens, count = _placed(jax.eval_shape(build))
    held = params, state, cache if batch > 1 else None
    yield "prefill", read_tokens, (params, model, cache, tokens, count, count, chunk_for(model, prompt, capacity)), held
    yield "decoding", advance, (params, state, count, count, budgets), held


def _placed(shapes):
    """A cache is split as `by_heads` splits it, and the rest is whole on each device."""
    mesh = jax.sharding.get_mesh()

    def placed(x):
        shards = mesh.shape["data"] * mesh.shape["fsdp"]
        spec = jax.P(("data", "fsdp") if x.shape[0] % shards == 0 else None, "tensor") if x.ndim == 4 else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    return shapes if mesh.empty else jax.tree.map(placed, shapes)


def peaks(some_programs):
    """In bytes on one device, by name: what is held, and the compiler's count of temporaries and new outputs."""
    found = {}
    for name, function, arguments, held in some_programs:
        memory = function.lower(*arguments).compile().memory_analysis()
        shards = (jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(held))
        peak = sum(x.size * x.dtype.itemsize for x in shards)
        peak += memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        found[name] = max(peak, found.get(name, 0))
    return found
