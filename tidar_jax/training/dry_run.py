"""The size and the time of a run, for `--dry_run`. The size also refuses a run that cannot fit."""

import dataclasses
import datetime
import functools
import math
import timeit
from typing import Any

import jax
import jax.numpy as jnp

from tidar_jax.config.training import TrainConfig
from tidar_jax.data.batches import Batch
from tidar_jax.decoding.state import Cache
from tidar_jax.decoding.step import capacity_for
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Params, groups, shapes_in, shapes_on_mesh
from tidar_jax.ops.device import require_memory
from tidar_jax.ops.sharding import has_mesh
from tidar_jax.training import hosts
from tidar_jax.training.trainer import Recipe, TrainState, train_step

_PROCESS_BYTES = 1_200_000_000  # on a CPU: Python, JAX, the compiled programs, and what the allocator holds on to
_SHARE_OF_MATMUL_RATE, _SHARE_IN_INT16 = 0.5, 0.9  # about what a step reaches of XLA's


@dataclasses.dataclass(frozen=True)
class RunSize:
    """Bytes are for one device.

    Attributes:
        step_bytes: What a step needs besides the weights and the optimiser's state: gradients and activations.
        evaluation_bytes: What decoding the held-out prompts needs besides them.
        loading_bytes: What stacking the layers needs besides the weights. The optimiser has no state yet.
        response_bytes: What writing responses needs besides the weights, if the prompts are as long as they may be.
    """

    trained_parameters: int
    frozen_parameters: int
    weight_bytes: int
    optimizer_bytes: int
    step_bytes: int
    evaluation_bytes: int
    loading_bytes: int
    response_bytes: int

    @property
    def total_bytes(self) -> int:
        """At the run's peak, whatever its data."""
        training = self.optimizer_bytes + max(self.step_bytes, self.evaluation_bytes)
        return self.weight_bytes + max(self.loading_bytes, training)


def measure(config: TrainConfig, recipe: Recipe) -> RunSize:
    """On the current mesh. It reads neither weights nor data."""
    state, frozen = _state_shapes(recipe)
    weights = frozen | state.trained
    return RunSize(
        trained_parameters=sum(x.size for x in jax.tree.leaves(state.trained)),
        frozen_parameters=sum(x.size for x in jax.tree.leaves(frozen)),
        weight_bytes=bytes_on_device(weights),
        optimizer_bytes=bytes_on_device(state.optimizer),
        step_bytes=working_bytes(compile_step(config, recipe)),
        evaluation_bytes=_evaluation_bytes(config, recipe.model, weights),
        loading_bytes=_stacking_bytes(weights),
        response_bytes=_response_bytes(config, recipe.model, weights),
    )


def require_room_to_load(recipe: Recipe) -> None:
    """Before any weight is read."""
    state, frozen = _state_shapes(recipe)
    needed = bytes_on_device(frozen | state.trained) + _stacking_bytes(frozen | state.trained)
    require_memory(needed, "loading the model", "the model's size, or set mesh.fsdp")


def require_room(size: RunSize) -> None:
    for_step = size.weight_bytes + size.optimizer_bytes + size.step_bytes
    require_memory(for_step, "a training step", "micro_batch_size or data.sequence_length, or set remat or a mesh")
    require_memory(size.total_bytes, "evaluation", "evaluation.new_tokens, or set evaluation.prompts to 0")


def compile_step(config: TrainConfig, recipe: Recipe) -> jax.stages.Compiled:
    """The step that this run would take, on the current mesh."""
    return train_step.lower(*step_arguments(config, recipe)).compile()


def step_arguments(config: TrainConfig, recipe: Recipe) -> tuple[Any, ...]:
    """For `train_step`, with shapes in place of arrays."""

    def column(dtype: Any) -> jax.ShapeDtypeStruct:
        rows = config.batch_size, config.data.sequence_length
        return jax.ShapeDtypeStruct(rows, dtype, sharding=hosts.batch_sharding())

    batch = Batch(*map(column, (jnp.int32, jnp.int32, jnp.int32, bool)))  # type: ignore[arg-type]
    key = shapes_on_mesh(jax.eval_shape(jax.random.key, 0))
    return recipe, *_state_shapes(recipe), batch, key


def working_bytes(program: jax.stages.Compiled) -> int:
    """What it needs besides its arguments."""
    memory: Any = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def bytes_on_device(shapes: Any) -> int:
    def size(x: jax.ShapeDtypeStruct) -> int:
        return math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize

    return sum(map(size, jax.tree.leaves(shapes)))


def report(config: TrainConfig, recipe: Recipe) -> str:
    def gigabytes(**parts: int) -> str:
        return ", ".join(f"{name} {count / 1e9:.2f}" for name, count in parts.items() if count)

    size, execution = measure(config, recipe), recipe.model.execution
    tokens, mesh = config.batch_size * config.data.sequence_length, jax.sharding.get_abstract_mesh()
    axes = "".join(f", {axis} {devices}" for axis, devices in mesh.shape.items())
    dtype = "int16" if execution.int16 else execution.dtype
    process = 0 if execution.on_accelerator or has_mesh() else _PROCESS_BYTES
    peak = process + max(size.total_bytes, size.weight_bytes + size.response_bytes)
    held = gigabytes(process=process, weights=size.weight_bytes, optimiser=size.optimizer_bytes)
    in_turn = gigabytes(
        step=size.step_bytes,
        evaluation=size.evaluation_bytes,
        loading=size.loading_bytes,
        responses=size.response_bytes,
    )
    lines = {
        "Parameters": f"{size.trained_parameters:,} trained, {size.frozen_parameters:,} frozen",
        "Tokens": f"{tokens:,} a step, {tokens * config.steps:,} in {config.steps:,} steps",
        "Devices": f"{max(mesh.size, 1)} x {jax.devices()[0].device_kind}{axes}, computing in {dtype}",
        "Memory per device": f"{peak / 1e9:.2f} GB: {held}, and the largest of {in_turn}",
    }
    if seconds := _seconds_of_a_step(config, recipe):
        total = datetime.timedelta(seconds=round(seconds * config.steps))
        lines["Time"] = f"about {total} at {seconds:.3g} s a step, besides compiling, responses and evaluation"
    return "\n".join(f"{name:<19}{value}" for name, value in lines.items())


def _seconds_of_a_step(config: TrainConfig, recipe: Recipe) -> float | None:
    """From its arithmetic, and the speed of a matmul like its MLP's. The step itself could take hours."""
    model, loss, length = recipe.model, recipe.loss, config.data.sequence_length
    with jax.set_mesh(None):
        positions, ones = jnp.arange(length)[None], jnp.ones((1, length), jnp.int32)
        examples = jax.jit(functools.partial(loss.examples, model))(
            Batch(ones, positions, ones, positions > 0), jax.random.key(0)
        )
        if (flops := loss.flops(model, examples)) is None:
            return None
        sizes = min(length, 4096), 2 * model.config.mlp_width
        x, weight = (jnp.full((size, model.config.width), 0.3, model.execution.dtype) for size in sizes)
        product = jax.jit(lambda x, weight: jax.lax.fori_loop(0, 2, lambda _, x: x @ weight.T @ weight, x))
        seconds = min(timeit.repeat(lambda: product(x, weight).block_until_ready(), number=1, repeat=3))
    share = _SHARE_IN_INT16 if model.execution.int16 else _SHARE_OF_MATMUL_RATE
    rate = share * 8 * len(x) * weight.size / seconds * max(jax.sharding.get_abstract_mesh().size, 1)
    return float(flops) * config.batch_size * (4 / 3 if config.remat else 1) / rate


def _state_shapes(recipe: Recipe) -> tuple[TrainState, Params]:
    return shapes_on_mesh(jax.eval_shape(lambda: recipe.start(recipe.model.random_params(jax.random.key(0)))))


def _stacking_bytes(weights: Params) -> int:
    return max(map(bytes_on_device, groups(weights)))


def _evaluation_bytes(config: TrainConfig, model: Transformer, weights: Params) -> int:
    """From shapes alone, since the decoder takes as long to compile as the step. The held-out losses need less."""
    evaluation = config.evaluation
    if not (evaluation.held_out and evaluation.prompts) or jax.process_count() > 1:
        return 0
    capacity = capacity_for(model, config.data.sequence_length + evaluation.new_tokens)
    return max(_stacking_bytes(weights), _decoding_bytes(config, model, weights, 1, capacity))


def _response_bytes(config: TrainConfig, model: Transformer, weights: Params) -> int:
    """For an adapter, whose data is usually prompts. On a mesh, they are written with another split of the weights."""
    if config.trains_base or jax.sharding.get_abstract_mesh().size > 1:
        return 0
    batch, longest = config.data.response_batch_size, config.data.sequence_length + config.data.response_tokens
    return _decoding_bytes(config, model, weights, batch + (batch > 1), capacity_for(model, longest, batch))


def _decoding_bytes(config: TrainConfig, model: Transformer, weights: Params, slots: int, capacity: int) -> int:
    execution, cache = model.execution, bytes_on_device(jax.eval_shape(lambda: Cache.empty(model, slots, capacity)))
    is_packed = execution.platform == "cpu" and not has_mesh()  # the CPU kernels read a copy in their own layout
    is_rounded = config.trains_base and execution.dtype != "float32"
    copy = shapes_on_mesh(shapes_in(execution.dtype if config.trains_base else "bfloat16", weights))
    return cache + (bytes_on_device(copy) if is_packed or is_rounded else 0)
