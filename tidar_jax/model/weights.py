"""The weights: what each parameter is, and the forms that they take.

The *plain* form is nested dicts of arrays, with each run of alike layers stacked along a first axis, as training
scans them. Decoding needs arrays for each layer, since a scan would copy them, and then *packs* those for the device's
matmul.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from tidar_jax.config.mesh import FSDP_AXIS, TENSOR_AXIS
from tidar_jax.config.model import ModelConfig
from tidar_jax.ops.device import Execution
from tidar_jax.ops.sharding import constrain, dividing, has_mesh
from tidar_jax.ops.xla import quantize

Params = dict[str, Any]
_Flat = dict[tuple[str, ...], Any]


class Parameter(NamedTuple):
    """What a parameter is.

    Attributes:
        collection: `params` for the base model, or `drafter`.
        axes: Logical names. A matrix is [outputs, inputs], as in Hugging Face.
        spread: Of its first values, which are normal. With `by_fan_in`, it is divided by the root of the inputs.
    """

    collection: str
    axes: tuple[str, ...]
    spread: float = 0.0
    by_fan_in: bool = False
    mean: float = 0.0

    def init(self, key: Array, shape: tuple[int, ...]) -> Array:
        if not self.spread:
            return jnp.full(shape, self.mean, jnp.float32)
        return nn.initializers.normal(self.spread * shape[-1] ** (-0.5 * self.by_fan_in))(key, shape)

    @property
    def is_vector(self) -> bool:
        return len(self.axes) == 1

    @property
    def is_multiplied(self) -> bool:
        return not self.is_vector and "slots" not in self.axes

    @property
    def is_linear_map(self) -> bool:
        """A matrix that is no table of embeddings."""
        return self.is_multiplied and "vocab" not in self.axes

    @property
    def is_base_matrix(self) -> bool:
        """These take the model's dtype, or are quantised. All others are stored as float32."""
        return self.collection == "params" and not self.is_vector


_HEAD_SPREADS = {
    "hidden": 0.5,
    "verified": 0.5,
    "tokens": 0.5,
    "facts": 2,
    "gate_up": 1,
    "down": 1,
    "direction": 0,
    "scalars": 0,
}
# By the end of each one's path.
PARAMETERS = {
    "embedding": Parameter("params", ("vocab", "width"), 0.02),
    "output": Parameter("params", ("vocab", "width"), 0.02),
    "qkv/weight": Parameter("params", ("heads", "width"), 0.02),
    "out/weight": Parameter("params", ("width", "heads"), 0.02),
    "gate_up/weight": Parameter("params", ("mlp", "width"), 0.02),
    "down/weight": Parameter("params", ("width", "mlp"), 0.02),
    "per_layer_embedding": Parameter("params", ("vocab", "width"), 0.02),
    "per_layer_projection": Parameter("params", ("outputs", "width"), 0.02),
    "embedding_gate/weight": Parameter("params", ("outputs", "width"), 0.02),
    "embedding_out/weight": Parameter("params", ("width", "inputs"), 0.02),
    "bias": Parameter("params", ("outputs",)),
    "scale": Parameter("params", ("outputs",), mean=1),
    "masks": Parameter("drafter", ("slots", "outputs"), 0.02),
    "per_layer_masks": Parameter("drafter", ("slots", "outputs"), 0.02),
    "lora_down": Parameter("drafter", ("rank", "inputs"), 1, by_fan_in=True),
    "lora_up": Parameter("drafter", ("outputs", "rank")),
    **{f"head/{name}": Parameter("drafter", ("outputs", "inputs"), x, True) for name, x in _HEAD_SPREADS.items()},
    "head/common": Parameter("drafter", ("vocab", "inputs")),
}
# Every device has the whole of any other logical axis.
_MESH_AXES = {"vocab": TENSOR_AXIS, "heads": TENSOR_AXIS, "mlp": TENSOR_AXIS, "width": FSDP_AXIS}


def parameter_at(path: Sequence[Any]) -> Parameter | None:
    """`path` has names or JAX's keys, and may lead through anything else first, such as an optimiser's state."""
    names = "/".join(str(getattr(key, "key", key)) for key in path).split("/")
    return PARAMETERS.get("/".join(names[-2:])) or PARAMETERS.get(names[-1])


def map_parameters(function: Callable[..., Any], *weights: Params) -> Params:
    return jax.tree.map_with_path(lambda path, *arrays: function(_known(path), *arrays), *weights)


def declare(module: nn.Module, name: str, *shape: int) -> Array:
    """A weight of `module`. Unlike `module.param`, this does not trace its `init` again on every call."""
    parameter = _known([module.name, name])
    return module.variable(parameter.collection, name, lambda: parameter.init(module.make_rng("params"), shape)).value


def _known(path: Sequence[Any]) -> Parameter:
    parameter = parameter_at(path)
    assert parameter, f"{path} is not in PARAMETERS"
    return parameter


def shapes_in(dtype: str, weights: Params) -> Params:
    """The shapes of `weights` when the base model's matrices are held in `dtype`."""
    return map_parameters(
        lambda kind, x: jax.ShapeDtypeStruct(x.shape, dtype if kind.is_base_matrix else x.dtype), weights
    )


# Sharding, on the mesh that `jax.set_mesh` has set.


def shapes_on_mesh(weights: Any) -> Any:
    """The shapes of `weights`, each with the sharding that `place` gives it."""

    def shape(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), _spec(path, x)) if has_mesh() else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map_with_path(shape, weights)


def place(weights: Any) -> Any:
    """Host arrays, under their names (nested, or joined by slashes), moved to the devices."""
    if not has_mesh():
        return jax.device_put(weights)

    def shards(x: np.ndarray, shape: jax.ShapeDtypeStruct) -> Array:
        return jax.make_array_from_callback(x.shape, shape.sharding, x.__getitem__)

    return jax.tree.map(shards, weights, shapes_on_mesh(weights))


def as_weights(tree: Any) -> Any:
    """`place`, under `jax.jit`: for weights, stacked or not, and for their gradients and the optimiser's state."""
    return jax.tree.map_with_path(lambda path, x: constrain(x, _spec(path, x)), tree)


def _spec(path: Any, x: Any) -> jax.P:
    parameter = parameter_at(path)
    axes = [_MESH_AXES.get(axis) for axis in parameter.axes] if parameter else []
    return dividing(x.shape, *[None] * (x.ndim - len(axes)), *axes) if any(axes) and x.ndim >= len(axes) else jax.P()


# Stacked layers, and arrays for each layer.


def stack_name(layers: range) -> str:
    return f"layers_{layers.start}" if layers.start else "layers"


def stack_layers(params: Params, config: ModelConfig) -> Params:
    stacked = {}
    for collection, weights in params.items():
        stacked[collection] = {name: tree for name, tree in weights.items() if not name.startswith("layer_")}
        for layers in config.stacks if "layer_0" in weights else ():
            trees = (weights[f"layer_{index}"] for index in layers)
            stacked[collection][stack_name(layers)] = jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)
    return stacked


def unstack_layers(params: Params) -> Params:
    unstacked = {}
    for collection, weights in params.items():
        unstacked[collection] = {name: tree for name, tree in weights.items() if not name.startswith("layers")}
        for name in (name for name in weights if name.startswith("layers")):
            stacks, structure = jax.tree.flatten(weights[name])
            for index, arrays in enumerate(zip(*stacks, strict=True), int(name.partition("_")[2] or 0)):
                unstacked[collection][f"layer_{index}"] = jax.tree.unflatten(structure, arrays)
    return unstacked


@functools.partial(jax.jit, static_argnames="config")
def stack(group: Params, config: ModelConfig) -> Params:
    return as_weights(stack_layers(group, config))


@jax.jit
def unstack(group: Params) -> Params:
    return as_weights(unstack_layers(group))


def into_stacks(params: Params, config: ModelConfig) -> Params:
    """Deletes each kind of matrix of `params` once it is stacked, so that the model is never held twice."""
    return _converted(params, functools.partial(stack, config=config))


def out_of_stacks(params: Params) -> Params:
    """The reverse, which deletes the stacks."""
    return _converted(params, unstack)


def groups(params: Params) -> list[Params]:
    """What is converted together: each kind of the base model's matrices, and then all the layers' small weights."""
    grouped: dict[str, _Flat] = {}
    for path, weight in flatten_dict(params).items():
        if path[1].startswith("layer"):
            grouped.setdefault(path[2] if _known(path).is_base_matrix else "small", {})[path] = weight
    return [unflatten_dict(grouped[name]) for name in sorted(grouped)]


def release(tree: Any) -> None:
    """Frees the devices' memory now, whoever else refers to these arrays."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            array.delete()


def _converted(params: Params, convert: Callable[[Params], Params]) -> Params:
    flat = {path: weight for path, weight in flatten_dict(params).items() if not path[1].startswith("layer")}
    for group in groups(params):
        flat |= flatten_dict(jax.block_until_ready(convert(group)))
        release(group)
    return unflatten_dict(flat)


# Packing.


def pack(weights: Params, execution: Execution, int8: bool = False) -> Params:
    """From the plain form to what `step` takes. The result shares no array with `weights`."""
    if execution.on_cpu_kernels:  # on the host, layers are views
        return pack_layers(unstack_layers(jax.device_get(weights)), execution, int8)
    return pack_layers(unstack(weights), execution, int8)


def pack_layers(params: Params, execution: Execution, int8: bool = False) -> Params:
    """From arrays for each layer. It empties `params` as it goes, so that the weights are never held twice."""
    loose = flatten_dict(params)
    params.clear()
    return unflatten_dict((_in_panels if execution.on_cpu_kernels else _with_lora_joined)(loose, execution, int8))


def unpack(params: Params, config: ModelConfig, lora_rank: int) -> Params:
    """From what `step` takes to the plain form, with whatever rounding packing did. The result shares no array."""
    flat = {name: x.dense() if hasattr(x, "dense") else x for name, x in flatten_dict(params).items()}
    for name in [name for name, weight in flat.items() if weight is None]:
        joined = ("params", *name[1:-1], "weight")
        flat[joined], flat[name] = jnp.split(flat[joined], [len(flat[joined]) - lora_rank])
    plain = map_parameters(lambda kind, x: x if kind.is_base_matrix else x.astype("float32"), unflatten_dict(flat))
    return stack(plain, config)


def fits_bfloat16(params: Params) -> bool:
    """Whether the base model's matrices lose nothing in it, as most published ones do."""
    matrices = (np.asarray(x, np.float32) for name, x in flatten_dict(params).items() if _known(name).is_base_matrix)
    return not any(np.bitwise_or.reduce(matrix.view(np.uint32), None) & 0xFFFF for matrix in matrices)


def is_quantized(params: Params) -> bool:
    return any(leaf.dtype == jnp.int8 for leaf in jax.tree.leaves(params["params"]["embedding"]))


def _with_lora_joined(loose: _Flat, execution: Execution, int8: bool) -> _Flat:
    """For XLA. Each LoRA's first matrix becomes the last rows of the weight that it adapts, which saves a matmul."""
    packed: _Flat = {}
    dtype = execution.activation_dtype  # a CPU would widen 16-bit weights again in every pass
    for name in [name for name in loose if name[0] == "params"]:
        parts, lora = [loose.pop(name)], ("drafter", *name[1:-1], "lora_down")
        if name[-1] == "weight" and lora in loose and execution.joins_lora:
            parts.append(loose.pop(lora))
            packed[lora] = None
        if not _known(name).is_base_matrix:
            packed[name] = parts[0].astype("float32")
        elif int8:
            packed[name] = jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *map(quantize, parts))
        else:
            packed[name] = jnp.concatenate([part.astype(dtype) for part in parts])
    return packed | {name: weight.astype(dtype) for name, weight in loose.items()}


def _in_panels(loose: _Flat, execution: Execution, int8: bool) -> _Flat:
    """For the CPU kernels. The drafter's matrices take the model's dtype, but are not quantised."""
    names = [name for name in loose if _known(name).is_multiplied]
    dtypes = {name: "int8" if int8 and _known(name).is_base_matrix else execution.dtype for name in names}
    memory = execution.ops.HugePages([(loose[name].shape, dtypes[name]) for name in names])

    def in_panels(name: tuple[str, ...]) -> Any:
        weight = loose.pop(name)
        matrix = quantize(weight) if dtypes[name] == "int8" else np.asarray(weight, execution.dtype)
        return execution.ops.Panels.of(matrix, memory.allocate)

    with ThreadPoolExecutor(2) as pool:  # each holds a matrix twice
        panels = dict(zip(names, pool.map(in_panels, names), strict=True))
    return panels | jax.device_put({name: np.array(weight, np.float32) for name, weight in loose.items()})
