"""A Hugging Face model's weights: reading them into a `Bundle`, their fingerprint, and writing them back."""

import contextlib
import dataclasses
import hashlib
import io
import json
import math
import mmap
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from tidar_jax.config.errors import InputError, require, require_range
from tidar_jax.config.folders import cache_folder
from tidar_jax.config.model import DrafterConfig, ModelConfig
from tidar_jax.model.families import FAMILIES
from tidar_jax.model.families.llama import EMBEDDING, HEAD, Llama, Shapes
from tidar_jax.model.weights import Params, place
from tidar_jax.storage.hf_config import read_config, read_family, read_mask_token, require_plain_generation
from tidar_jax.storage.hub import INDEX_FILE, PEFT_FILE, WEIGHTS_FILE, local_folder, weight_files
from tidar_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Base:
    """The Hugging Face model that a drafter was trained on: where to find it, and how to recognise it.

    Args:
        name: A hub id, or a folder's absolute path.
        fingerprint: A hash of every weight, and of the settings that change the logits.
        revision: The commit, for a model from the hub.
        sampled_fingerprint: What format 1 recorded in its place: a hash of a few values of each tensor.
    """

    name: str
    fingerprint: str
    revision: str | None = None
    sampled_fingerprint: str | None = None

    def has(self, fingerprint: str) -> bool:
        """Whether a run or drafter that recorded `fingerprint`, in either format, was made from this model."""
        return fingerprint in (self.fingerprint, self.sampled_fingerprint)


@dataclass(frozen=True)
class Bundle:
    config: ModelConfig
    params: Params
    tokenizer: Tokenizer
    base: Base | None = None
    drafter: DrafterConfig | None = None
    template_args: dict[str, Any] = field(default_factory=dict)


def read_base(name: str, dtype: str | None, revision: str | None = None) -> Bundle:
    """A Hugging Face model, from a folder or the hub. It has a drafter if it has a mask token."""
    folder = local_folder(name, revision=revision)
    require(
        not (folder / PEFT_FILE).exists(),
        f"{name} holds a PEFT adapter ({PEFT_FILE}), which cannot be applied. Merge it with PEFT's merge_and_unload "
        "and save the result in a new folder, or move the adapter's files away to use the weights without it",
    )
    config, mask_token = read_config(folder), read_mask_token(folder)
    require_plain_generation(folder)
    with ThreadPoolExecutor(1) as pool:  # a small model's tokenizer takes as long to load as its weights
        tokenizer = pool.submit(Tokenizer, folder)
        if not (folder / "tokenizer.json").is_file():
            tokenizer.result()  # refuses now, and not after a large model has been read
        weights, fingerprint, sampled_fingerprint = read_weights(folder, config, dtype)
    for token in tokenizer.result().eos_ids:
        require_range(f"{folder}'s eos_token_id", token, -1, 2**31 - 1)
    name, commit = (str(folder.resolve()), None) if folder == Path(name).expanduser() else (name, folder.name)
    params, drafter = {"params": weights}, None
    if mask_token:
        mask_id, drafter = mask_token
        params["drafter"] = {
            "masks": jnp.tile(weights["embedding"][mask_id].astype("float32"), (drafter.block_size, 1))
        }
    return Bundle(config, params, tokenizer.result(), Base(name, fingerprint, commit, sampled_fingerprint), drafter)


# Hugging Face tensors to the transformer's `params` collection, and back.


SHARD_BYTES = 2 * 10**9
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


def read_weights(folder: Path, config: ModelConfig, dtype: str | None) -> tuple[Params, str, str]:
    """The weights on the device, with matrices in `dtype` or else as stored, then their two fingerprints."""
    family = read_family(folder)
    wanted, weights = family.tensor_map(config), dict[str, Any]()
    with contextlib.ExitStack() as open_files:
        stored = _open_shards(folder, family.spare_tensors(config), open_files)
        _check_tensors(folder, stored, wanted, config.tied)
        fingerprinter = Fingerprinter(config, [folder / name for name in weight_files(folder)])
        for name, shapes in wanted.items():
            parts = [stored[part] for part in shapes]
            ends, row = np.cumsum([part.shape[0] for part in parts]), parts[0].shape[1:]
            joined = aligned_array((ends[-1], *row), (dtype or parts[0].dtype) if row else "float32")
            for part, rows in zip(parts, np.split(joined, ends[:-1]), strict=True):
                fingerprinter.add(part.read(into=rows))
            weights |= place({name: joined + offset if (offset := _offset(family, name)) else joined})
    return unflatten_dict(weights, sep="/"), fingerprinter.finish(), fingerprinter.sampled


def write_weights(folder: Path, config: ModelConfig, weights: Params, family: Llama) -> None:
    """All in the embedding's dtype, and in shards, so that only one shard is ever copied to the host."""
    flat, wanted, dtype = flatten_dict(weights, sep="/"), family.tensor_map(config), weights["embedding"].dtype
    shards, total = dict[int, list[str]](), 0
    for name, shapes in wanted.items():
        shards.setdefault(total // SHARD_BYTES, []).append(name)
        total += sum(map(math.prod, shapes.values())) * dtype.itemsize
    homes = dict[str, str]()
    for number, names in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS_FILE
        tensors = dict[str, np.ndarray]()
        for name in names:
            ends = np.cumsum([shape[0] for shape in wanted[name].values()])
            weight = np.asarray(flat[name]) - offset if (offset := _offset(family, name)) else flat[name]
            tensors.update(zip(wanted[name], np.split(np.asarray(weight, dtype), ends[:-1]), strict=True))
        save_tensors(folder / file, tensors, {"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    # Even one file gets an index, which tells other programs that the drafter beside it is no shard.
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _offset(family: Llama, name: str) -> int:
    return family.norm_offset if name.endswith("norm/scale") else 0


class _Stored(NamedTuple):
    """Where a tensor lies. safetensors would read it into small fresh pages, which takes several times as long."""

    file: io.BufferedReader
    name: str
    kind: str
    shape: tuple[int, ...]
    start: int

    @property
    def dtype(self) -> str:
        message = f"{self.name} is stored as {self.kind}, and quantised weights are not supported"
        require(self.kind in _FLOATS, message)
        return _FLOATS[self.kind]

    def read(self, into: np.ndarray | None = None) -> np.ndarray:
        """The tensor as it is stored. `into` gets it too, in its own dtype."""
        tensor = into if into is not None and into.dtype == self.dtype else aligned_array(self.shape, self.dtype)
        self.file.seek(self.start)
        is_whole = self.file.readinto(tensor.view(np.uint8)) == tensor.nbytes
        require(is_whole, f"{self.file.name} was cut short as it was read")
        if into is not None and into is not tensor:
            np.copyto(into, tensor, casting="unsafe")
        return tensor


def _tensors_in(path: Path, open_files: contextlib.ExitStack) -> list[_Stored]:
    """They share one open file, so that a save which replaces it meanwhile cannot mix two models."""
    open_tensors(path)  # checks the header against the file
    file = open_files.enter_context(path.open("rb"))
    entries, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    entries.pop("__metadata__", None)
    return [
        _Stored(file, name, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
        for name, entry in entries.items()
    ]


def _open_shards(folder: Path, spare: Sequence[str], open_files: contextlib.ExitStack) -> dict[str, _Stored]:
    """The language model's tensors, under Llama's names."""
    files, stored = weight_files(folder), dict[str, _Stored]()
    renamed = {pattern: usual for family in FAMILIES.values() for pattern, usual in family.renamed.items()}
    unused = re.compile("|".join([*spare, *(pattern for family in FAMILIES.values() for pattern in family.unused)]))
    require(files, f"{folder} has no {WEIGHTS_FILE}; pickled weights are not read")
    for tensor in (tensor for file in files for tensor in _tensors_in(folder / file, open_files)):
        usual_name = tensor.name
        for pattern, replacement in renamed.items():
            usual_name = re.sub(pattern, replacement, usual_name)
        require(usual_name not in stored, f"{folder} holds two tensors for {usual_name}")
        stored[usual_name] = tensor
    return {name: tensor for name, tensor in stored.items() if not unused.search(name)}


def _check_tensors(folder: Path, tensors: dict[str, _Stored], wanted: dict[str, Shapes], tied: bool) -> None:
    shapes = {part: shape for parts in wanted.values() for part, shape in parts.items()}
    has_second_copy = tied and HEAD in tensors
    expected, stored = set(shapes), set(tensors) - ({HEAD} if has_second_copy else set())
    for fault, names in (("missing", expected - stored), ("unused", stored - expected)):
        listed = ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        require(not names, f"{folder}: the tensors do not fit config.json; {fault}: {listed}")
    for part, shape in shapes.items():
        found = tensors[part].shape
        require(found == shape, f"{folder}: {part} is {found}, and config.json implies {shape}")
    if has_second_copy:
        head, embedding = tensors[HEAD], tensors[EMBEDDING]
        equal = head.shape == embedding.shape and np.array_equal(head.read(), embedding.read())
        require(equal, f"{folder}: tie_word_embeddings is true, but {HEAD} differs from the embedding")


# A model's fingerprint: a hash of every weight, and of the settings that change its logits.
#
# It depends on neither the dtype that the same values are stored in, nor the files that they are split over.


_DIGITS = 32
_CHUNK = 2**20  # values that one thread hashes at a time
_SAMPLE = 64  # values of each tensor in a fingerprint of format 1
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest of any file system


class Fingerprinter:
    """Is shown each tensor as it is read. Files that have not changed since they were last hashed are not hashed again.

    `sampled` is the fingerprint by which runs and drafters of format 1 know their base model.
    """

    def __init__(self, config: ModelConfig, files: Sequence[Path]) -> None:
        settings = _settings(config)
        self._whole, self._sampled = hashlib.sha256(settings.encode()), hashlib.sha256()
        self._note = _note_for(settings, files) if files else None
        self._known = _read_note(self._note) if self._note else None
        self._pool = ThreadPoolExecutor()

    def add(self, tensor: np.ndarray) -> None:
        values = tensor.ravel()
        self._sampled.update(values[:: values.size // _SAMPLE | 1].astype(np.float32).tobytes())
        if not self._known:
            chunks = (values[start : start + _CHUNK] for start in range(0, values.size, _CHUNK))
            self._whole.update(b"".join(self._pool.map(_hash_values, chunks)))

    @property
    def sampled(self) -> str:
        return self._sampled.hexdigest()[:16]

    def finish(self) -> str:
        self._pool.shutdown()
        fingerprint = self._known or self._whole.hexdigest()[:_DIGITS]
        if self._note and not self._known:
            with contextlib.suppress(OSError):  # with no cache, each start hashes the files
                self._note.parent.mkdir(parents=True, exist_ok=True)
                self._note.write_text(fingerprint, encoding="ascii")
        return fingerprint


def _settings(config: ModelConfig) -> str:
    """Without defaults, so that a new field keeps old fingerprints valid, or the context, which changes no logit."""
    fields, defaults = (flatten_dict(dataclasses.asdict(each), sep=".") for each in (config, ModelConfig()))
    chosen = {name: value for name, value in fields.items() if value != defaults[name] and name != "context"}
    return json.dumps(
        {name: v if isinstance(v, str | tuple) else float(v) for name, v in chosen.items()}, sort_keys=True
    )


def _hash_values(values: np.ndarray) -> bytes:
    """As bfloat16, which most models are stored in, if that holds them exactly, and otherwise as float32."""
    if values.dtype != ml_dtypes.bfloat16:
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        values = bits if (bits & 0xFFFF).any() else (bits >> 16).astype(np.uint16)
    return hashlib.sha256(values.view(np.uint8)).digest()


def _note_for(settings: str, files: Iterable[Path]) -> Path | None:
    """Where the fingerprint of these files, as they are now, is kept. Any write moves a file's ctime."""
    stats = {str(file.resolve()): file.stat() for file in files}
    if any(time.time_ns() - stat.st_ctime_ns < _CLOCK_TICK_NS for stat in stats.values()):
        return None  # a second write within the same tick would not show
    states = [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    return cache_folder() / "fingerprints" / hashlib.sha256(json.dumps([settings, states]).encode()).hexdigest()


def _read_note(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", text := path.read_text(encoding="ascii")):  # or it was cut short
            return text
    return None


# Safetensors files.


def open_tensors(path: Path) -> Any:
    try:
        # Not mapped, or the whole file would count as our memory beside the arrays read from it.
        return safetensors.safe_open(path, framework="numpy", backend="pread")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing, cut short or not safetensors: {error}") from None


def aligned_array(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An empty array that JAX, on a CPU, takes over without a copy. Unlike the heap's, its memory is given back."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, which are quicker to fill
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def save_tensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str]) -> None:
    """Write the whole file or nothing."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    # safetensors writes an array's memory as it lies, which would silently scramble a transposed view.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    unfinished.touch()
    usual_mode = unfinished.stat().st_mode  # safetensors leaves its file readable by the owner alone
    try:
        safetensors.numpy.save_file(contiguous, unfinished, metadata)
    except safetensors.SafetensorError as error:  # which is how it reports a full disk
        unfinished.unlink(missing_ok=True)
        raise InputError(f"saving {path} failed: {error}") from None
    unfinished.chmod(usual_mode)
    unfinished.replace(path)
