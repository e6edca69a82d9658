"""Packed sequences: as they are stored, one number a token, and as training takes them."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from tidar_jax.config.errors import require, require_range
from tidar_jax.data.documents import Document, RowEncoder
from tidar_jax.data.store import Result
from tidar_jax.text.files import Row
from tidar_jax.text.tokenizer import Tokenizer

Packed = Int[np.ndarray, "sequences length"]

CODE = np.dtype("<u4")  # a token's id, above three flags. Padding is 0
_PRESENT, _TARGET, _FIRST, _FLAG_BITS = 1, 2, 4, 3


class Batch(NamedTuple):
    """`segment_ids` number a sequence's documents from 1, and padding 0. `positions` restart in each document.

    `loss_mask` marks the tokens that are to be predicted.
    """

    tokens: Int[Array, "*batch length"]
    positions: Int[Array, "*batch length"]
    segment_ids: Int[Array, "*batch length"]
    loss_mask: Bool[Array, "*batch length"]


def pack(documents: Sequence[Document], length: int) -> Packed:
    """Each document goes, whole, into the first sequence with room for it. Grain's packer takes 100 us for each."""
    enough = 2 * sum(len(document.tokens) for document in documents) // length + 1  # all but one end up half full
    packed, room = np.zeros((enough, length), CODE), np.full(enough, length)
    for document in documents:
        size = len(document.tokens)
        sequence = (room >= size).argmax()
        packed[sequence, length - room[sequence] :][:size] = _coded(document)
        room[sequence] -= size
    return packed[room < length]


def batches(
    records: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    sequence_length: int = 512,
    batch_size: int = 1,
    seed: int = 0,
    template_args: Mapping[str, Any] | None = None,
) -> Iterator[Batch]:
    """Shuffled batches without end, from records that fit in memory. A record is what a line of a data file holds."""
    require_range("sequence_length", sequence_length, 4)
    require_range("batch_size", batch_size, 1)
    encode = RowEncoder(tokenizer, template_args or {}, {}, sequence_length, skip_long_rows=False, can_respond=True)
    documents: list[Document] = []
    for number, record in enumerate(records, 1):
        require(isinstance(record, Mapping), f"record {number} must be a mapping, such as {{'text': ...}}")
        example = encode(Row(dict(record), f"record {number}"))
        require(not example.question, f"record {number} has a prompt and no answer; add a completion")
        documents += example.documents
    require(documents, "the records have no text or assistant's turn to train on")
    packed, random = pack(documents, sequence_length), np.random.default_rng(seed)
    order = (index for _ in itertools.count() for index in random.permutation(len(packed)))
    return (batch_of(packed[list(indices)]) for indices in itertools.batched(order, batch_size))


def batch_of(packed: Packed) -> Batch:
    codes, index = packed.astype(np.int32), np.arange(packed.shape[-1], dtype=np.int32)
    is_present, is_first = (codes & _PRESENT) > 0, (codes & _FIRST) > 0
    positions = (index - np.maximum.accumulate(index * is_first, axis=-1)) * is_present
    documents = is_first.cumsum(-1, dtype=np.int32) * is_present
    return Batch(codes >> _FLAG_BITS, positions, documents, (codes & _TARGET) > 0)  # type: ignore[arg-type]


def documents_in(packed: Packed) -> list[Document]:
    codes = packed[packed > 0]
    pieces = np.split(codes, np.flatnonzero(codes & _FIRST))[1:]
    return [Document(piece >> _FLAG_BITS, (piece & _TARGET) > 0) for piece in pieces]


def _coded(document: Document) -> Int[np.ndarray, " length"]:
    codes = document.tokens << _FLAG_BITS | document.loss_mask * _TARGET | _PRESENT
    codes[0] |= _FIRST
    return codes


# On disk, all sequences have one size, so any can be read with no index and nothing kept in memory.


_FILE = "sequences.bin"
_WINDOW = 512  # sequences' worth of documents that are packed together


def write_sequences(folder: Path, documents: Iterable[Document], length: int) -> Counter[str]:
    """Returns the counts of sequences, tokens and targets."""
    counts, stream = Counter[str](), iter(documents)
    with (folder / _FILE).open("wb") as file:
        while True:
            window, full = [], counts["tokens"] + _WINDOW * length
            while counts["tokens"] < full and (document := next(stream, None)):
                window.append(document)
                counts.update(tokens=len(document.tokens), targets=int(document.loss_mask.sum()))
            if not window:
                return counts
            packed = pack(sorted(window, key=lambda document: -len(document.tokens)), length)  # short ones fill gaps
            file.write(packed.tobytes())
            counts["sequences"] += len(packed)


class Sequences:
    """The sequences of many folders, end to end."""

    def __init__(self, parts: Sequence[Result], length: int) -> None:
        self._paths, self._length = [part.folder / _FILE for part in parts], length
        counts = [part.summary.get("sequences", 0) for part in parts]
        self._starts = [0, *itertools.accumulate(counts)]
        for path, count in zip(self._paths, counts, strict=True):
            is_whole = path.exists() and path.stat().st_size == count * length * CODE.itemsize
            require(is_whole, f"{path} is damaged; delete {path.parent} to have it made again")

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Int[np.ndarray, " length"]:
        part = bisect.bisect_right(self._starts, index) - 1
        offset = (index - self._starts[part]) * self._length * CODE.itemsize
        return np.fromfile(self._paths[part], CODE, self._length, offset=offset)
