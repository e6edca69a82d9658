"""One run to a folder: its checkpoints, and the settings and inputs that resume it. Any others are refused."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, UInt32
from orbax.checkpoint import v1 as ocp

from tidar_jax.config import training
from tidar_jax.config.errors import require
from tidar_jax.config.folders import RUN_LOCK, locked, require_run_folder
from tidar_jax.config.model import RopeConfig
from tidar_jax.config.training import TrainConfig
from tidar_jax.data.responses import require_response_file
from tidar_jax.data.sources import arithmetic_problems, pieces_by_source
from tidar_jax.data.store import digest
from tidar_jax.model.weights import place
from tidar_jax.ops.sharding import has_mesh
from tidar_jax.storage.hub import DRAFTER_FILE
from tidar_jax.storage.pretrained import Bundle
from tidar_jax.storage.run import (
    CHECKPOINTS,
    Description,
    checkpoint_path,
    explained,
    read_description,
    read_part,
    reading,
    saved_steps,
    without_echoes,
)
from tidar_jax.text.files import read_json, read_text
from tidar_jax.training.trainer import Loss, TrainState

_FREE_TO_CHANGE = (
    "output_dir",
    "steps",
    "mesh",
    "cluster",
    "micro_batch_size",
    "attention",
    "remat",
    "log_every",
    "tensorboard",
    "wandb",
    "save_every",
    "keep_checkpoints",
    "keep_every",
    *(f"data.{name}" for name in training.FREE_TO_CHANGE),
    "evaluation.every",
    "evaluation.prompts",
    "evaluation.new_tokens",
    "evaluation.compare",
)


def require_own_folder(config: TrainConfig) -> None:
    """For preparing too, which takes no lock, since any number of processes may share it."""
    caches = [config.prepared_folder, config.responses_file, Path(f"{config.responses_file}.lock")]
    require_run_folder(config.folder, [*caches, *(config.folder / name for name in training.KEPT_IN_RUN)])
    require_response_file(config.responses_file)


@contextlib.contextmanager
def claim(config: TrainConfig) -> Iterator[None]:
    require_own_folder(config)
    with locked(config.folder / RUN_LOCK, f"another run is using {config.folder}"):
        yield


def settings_of(config: TrainConfig) -> dict[str, Any]:
    """By dotted name, as they read back from JSON."""
    return _dotted(config)


def run_to_resume(config: TrainConfig) -> Description | None:
    """What the folder records of this run, or None if it holds no trained weights, and so takes any run."""
    folder, steps = config.folder, saved_steps(config.folder)
    if not steps:
        problem = f"{folder} holds a finished drafter, and no checkpoint to resume from"
        require(not (folder / DRAFTER_FILE).exists(), f"{problem}; give it as init_from, with another output_dir")
        return None
    saved = read_description(folder)
    before, now = _dotted(_with_new_fields(unflatten_dict(saved["settings"], sep="."), config)), settings_of(config)
    fixed = [name for name in before | now if not {name, name.partition(".")[0]} & set(_FREE_TO_CHANGE)]
    require_same(config, before, {name: now.get(name) for name in sorted(fixed)})
    require(steps[-1] <= config.steps, f"{folder} is already at step {steps[-1]}, beyond steps ({config.steps})")
    return saved


def loss_identity(loss: Loss | None) -> str | None:
    """Of a user's own: its class and its fields."""
    return re.sub(" at 0x[0-9a-f]+", "", f"{type(loss).__qualname__} {vars(loss)}") if loss else None


def require_same(config: TrainConfig, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, value in now.items():
        difference = f"{config.folder} holds another run: its {name} is {before.get(name)!r}, not {value!r}"
        require(before.get(name) == value, f"{difference}. Choose another output_dir")


def steps_to_keep(config: TrainConfig, saved: Description | None) -> list[int]:
    """The checkpoints that the run's earlier settings kept, which new settings must not delete."""
    if saved is None:
        return []
    steps, every = saved_steps(config.folder), saved["settings"]["keep_every"]
    if config.keep_checkpoints < saved["settings"]["keep_checkpoints"]:
        return steps
    return [step for step in steps if step in saved.get("kept_steps", ()) or (every and step % every == 0)]


def _dotted(settings: Any) -> dict[str, Any]:
    return flatten_dict(json.loads(json.dumps(settings, default=dataclasses.asdict)), sep=".")


def _with_new_fields(saved: Any, now: Any) -> Any:
    """`saved`, from JSON, with the default of each field that the config `now` has gained since."""

    def value(field: dataclasses.Field[Any]) -> Any:
        if field.name in saved:
            return _with_new_fields(saved[field.name], getattr(now, field.name))
        return field.default_factory() if callable(field.default_factory) else field.default

    if dataclasses.is_dataclass(now) and isinstance(saved, dict):
        return {field.name: value(field) for field in dataclasses.fields(now)}
    if isinstance(now, tuple | list) and isinstance(saved, list) and len(now) == len(saved):
        return list(map(_with_new_fields, saved, now))
    return saved


# The fingerprints of a run's model, tokenizer and data. A run resumes only on the inputs that it began with.


class Inputs(NamedTuple):
    """What a run began with.

    Attributes:
        model: The fingerprint of the weights that the run started from.
        tokenizer: That of the tokenizer and its chat template, with the template's arguments.
        data: That of the files' contents. How they are tokenised is left out, so that an upgrade stops no run.
        responder: The key that the starting model's responses are kept under.
        revision: The hub's commit of `config.model`, if it is from there.
    """

    model: str
    tokenizer: str
    data: str
    responder: str
    revision: str | None


def recorded_inputs(saved: Description | None) -> Inputs | None:
    return Inputs(**saved["inputs"]) if saved and "inputs" in saved else None


def inputs_of(config: TrainConfig, bundle: Bundle, saved: Description | None) -> Inputs:
    """Refused if they differ from those of the `saved` run. `bundle` is the model that this process starts from."""
    model, base = _model_fingerprint(config, bundle), bundle.base
    inputs = Inputs(
        model=model,
        tokenizer=digest([bundle.tokenizer.fingerprint, bundle.template_args]),
        data=data_fingerprint(config),
        responder=_responder_key(model, bundle),
        revision=base.revision if base and base.name == config.model else None,
    )
    if saved is None:
        return inputs
    if (before := recorded_inputs(saved)) is None:
        return inputs._replace(responder=_check_format_1(config, bundle, saved))
    for name in ("tokenizer", "data") if has_moved_on(config, saved) else ("model", "tokenizer", "data"):
        label = f"fingerprint of {name}"
        require_same(config, {label: getattr(before, name)}, {label: getattr(inputs, name)})
    return before


def has_moved_on(config: TrainConfig, saved: Description | None) -> bool:
    """Whether the process starts from weights that this run has trained, which must not write its responses."""
    return bool(saved and config.init_from and config.trains_base)


def responder_key(config: TrainConfig, bundle: Bundle) -> str:
    """Tells the model that a run starts from, from any that would write other responses."""
    return _responder_key(_model_fingerprint(config, bundle), bundle)


def is_responder(config: TrainConfig, bundle: Bundle, key: str) -> bool:
    return key in (responder_key(config, bundle), _format_1_identity(config, bundle))


def data_fingerprint(config: TrainConfig) -> str:
    return digest([[piece.contents for piece in pieces] for pieces in pieces_by_source(config)])


def _responder_key(model: str, bundle: Bundle) -> str:
    return digest([model, bundle.tokenizer.vocab_size])  # ids beyond the tokenizer's are never written


def _model_fingerprint(config: TrainConfig, bundle: Bundle) -> str:
    if bundle.base:
        return bundle.base.fingerprint
    if config.init_from:  # a checkpoint, of which each process may hold only some shards
        return digest([int(_checksum(weight)) for weight in jax.tree.leaves(bundle.params["params"])])
    return "random"  # the settings say the rest


@jax.jit
def _checksum(weight: Float[Array, "..."]) -> UInt32[Array, ""]:
    """Changes with any one value, and is the same on any mesh, since integers sum exactly."""
    bits = jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
    for axis in range(bits.ndim):
        bits *= 2 * jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) + 1
    return bits.sum()


# The fingerprints that runs of format 1 recorded. These formulas are only for resuming them, and must not change.


def _check_format_1(config: TrainConfig, bundle: Bundle, saved: Description) -> str:
    """Refuses inputs other than the `saved` run's, and returns the key of its responses."""
    settings, data = saved["settings"], config.data
    limits = data.sequence_length, data.skip_long_rows, not config.architecture
    identity = settings["fingerprint of model"] if config.init_from else _format_1_identity(config, bundle)
    tokenizer, draw = _format_1_tokenizer(bundle), [data.rows_per_file, config.seed if data.rows_per_file else 0]
    problems, jobs = arithmetic_problems(data.arithmetic_problems, config.seed), []
    for source, pieces in zip(data.sources, pieces_by_source(config), strict=True):
        shared = [tokenizer, bundle.template_args, source.fields, *limits]
        jobs.append([[shared, piece.contents, piece.span, draw] for piece in pieces])
        jobs[-1] += [[shared, problems]] if problems else []
    require_same(config, settings, {"fingerprint of model": identity})
    require_same(config, settings, {"fingerprint of data": digest([1, identity, jobs])})
    require_same(
        config, vars(RopeConfig(**saved["model"]["rope"])), vars(bundle.config.rope)
    )  # its fingerprint left out the config
    require_same(config, saved["model"], {"norm_eps": bundle.config.norm_eps})
    return settings["fingerprint of model"]


def _format_1_identity(config: TrainConfig, bundle: Bundle) -> str | None:
    if bundle.base:
        return bundle.base.sampled_fingerprint
    if not config.init_from:
        return config.model
    return hashlib.sha256(np.asarray(bundle.params["params"]["final_norm"]["scale"]).tobytes()).hexdigest()[:16]


def _format_1_tokenizer(bundle: Bundle) -> str:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    folder = bundle.tokenizer.folder
    settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    special = {n: t["content"] if isinstance(t, dict) else t for n, t in named.items() if isinstance(t, str | dict)}
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    definition = optional("tokenizer.json")
    vocab = definition["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {token: index for index, (token, _) in enumerate(vocab)}
    ends = [(ids | {t["content"]: t["id"] for t in definition.get("added_tokens", [])}).get(special.get("eos_token"))]
    for name in ("generation_config.json", "config.json"):
        listed = optional(name).get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
    described = json.dumps([template, special, [end for end in dict.fromkeys(ends) if end is not None]], sort_keys=True)
    return hashlib.sha256((folder / "tokenizer.json").read_bytes() + described.encode()).hexdigest()[:16]


# Saving a run in the background, and taking it up again.


_SAVE_TIMEOUT = 7 * 24 * 3600  # seconds. Orbax's own 20 minutes would end a run whose large model is on a slow disk


class Checkpoints(AbstractContextManager):
    """Each has the parts `weights` and `optimizer`, and the place in the data as its metadata."""

    def __init__(self, folder: Path, config: TrainConfig, kept_steps: Sequence[int] = ()) -> None:
        context = ocp.Context()
        context.asynchronous.timeout_secs = _SAVE_TIMEOUT
        policies = ocp.training.preservation_policies
        kept: list[Any] = [policies.LatestN(config.keep_checkpoints), policies.CustomSteps(kept_steps)]
        if config.keep_every:
            kept.append(policies.EveryNSteps(config.keep_every))
        self._orbax = ocp.training.Checkpointer(
            folder.resolve() / CHECKPOINTS,
            context=context,
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=True,
        )
        self._quiet = contextlib.ExitStack()
        self._quiet.enter_context(without_echoes())  # of a save that fails in the background

    def save(self, step: int, state: TrainState, place_in_data: Any) -> None:
        """Returns once the arrays are on the host."""
        with self._saving():  # unless forced, Orbax skips a save while the last is under way
            metadata = {"data": place_in_data}
            self._orbax.save_checkpointables_async(step, _parts(state), force=True, custom_metadata=metadata)

    def check(self) -> None:
        """Raise if the last save has failed, without waiting for one that is under way."""
        if not self._orbax.is_saving_in_progress():
            with self._saving():
                self._orbax.wait()

    def __exit__(self, *_: object) -> None:
        with self._quiet, self._saving():
            self._orbax.close()

    def _saving(self) -> AbstractContextManager[None]:
        return explained(f"saving to {self._orbax.directory} failed", "Earlier checkpoints are intact")


def restore(folder: Path, step: int, shapes: TrainState) -> tuple[TrainState, Any]:
    """The state, on the mesh of this run whichever saved it, and the place in the data."""
    path = checkpoint_path(folder, step)
    with reading(path):
        saved = {name: read_part(path, name, part) for name, part in _parts(shapes).items()}
        metadata: Any = ocp.checkpointables_metadata(path).custom_metadata
        place_in_data = metadata["data"]
    # Placed as a new run's arrays are, or the step would be compiled again.
    saved = saved if has_mesh() else place(saved)
    return TrainState(place(np.array(step, np.int32)), saved["weights"], saved["optimizer"]["state"]), place_in_data


def _parts(state: TrainState) -> dict[str, Any]:
    return {"weights": state.trained, "optimizer": {"state": state.optimizer}}
