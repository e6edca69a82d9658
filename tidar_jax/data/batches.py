"""Packed sequences: as they are stored, one number a token, and as training takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from tidar_jax.data.documents import Document

Packed = Int[np.ndarray, "sequences length"]

CODE = np.dtype("<u4")  # a token's id, above three flags. Padding is 0
_PRESENT, _TARGET, _FIRST, _FLAG_BITS = 1, 2, 4, 3


class Batch(NamedTuple):
    """`documents` numbers each sequence's documents from 1, and padding 0. `positions` restart in each."""

    tokens: Int[Array, "*batch length"]
    positions: Int[Array, "*batch length"]
    documents: Int[Array, "*batch length"]
    is_target: Bool[Array, "*batch length"]


def pack(documents: Sequence[Document], length: int) -> Packed:
    """Each document goes, whole, into the first sequence with room for it."""
    import grain  # here, so that `Batch` can be imported on Python 3.15

    codes = grain.MapDataset.source(documents).map(_coded).to_iter_dataset(grain.ReadOptions(0, 0))
    enough = 2 * sum(len(document.tokens) for document in documents) // length + 1  # all but one end up half full
    packed = grain.experimental.FirstFitPackIterDataset(
        codes, length_struct={"codes": length}, num_packing_bins=enough, shuffle_bins=False
    )
    return np.array([sequence["codes"] for sequence in packed], CODE).reshape(-1, length)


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


def _coded(document: Document) -> dict[str, np.ndarray]:
    codes = document.tokens << _FLAG_BITS | document.is_target * _TARGET | _PRESENT
    codes[0] |= _FIRST
    return {"codes": codes.astype(CODE)}
