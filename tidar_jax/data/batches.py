"""Documents to packed batches, on Grain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Array, Bool, Int

from tidar_jax.data.documents import Document

_OPEN_SEQUENCES = 32  # that first-fit packing may choose among


class Batch(NamedTuple):
    """`documents` numbers each sequence's documents from 1, and padding 0. `positions` restart in each."""

    tokens: Int[Array, "*batch length"]
    positions: Int[Array, "*batch length"]
    documents: Int[Array, "*batch length"]
    is_target: Bool[Array, "*batch length"]


def batches(documents: Sequence[Document], length: int, batch_size: int, seed: int | None) -> grain.IterDataset:
    """With a seed, epochs in fresh orders without end. Without, one pass in order."""
    dataset = grain.MapDataset.source(documents).map(_features)
    if seed is not None:
        dataset = dataset.shuffle(seed).repeat()
    packed = grain.experimental.FirstFitPackIterDataset(
        dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"tokens": length, "is_target": length},
        num_packing_bins=_OPEN_SEQUENCES,
        shuffle_bins=False,
    )
    return packed.batch(batch_size).map(_batch)


def _features(document: Document) -> dict[str, np.ndarray]:
    tokens = np.array(document.tokens, np.int32)
    return {"tokens": tokens, "is_target": (np.arange(len(tokens)) >= document.first_target).astype(np.int32)}


def _batch(packed: dict[str, Any]) -> Batch:
    return Batch(packed["tokens"], packed["tokens_positions"], packed["tokens_segment_ids"], packed["is_target"] > 0)
