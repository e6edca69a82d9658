"""The first stage of preparing: each piece of the files becomes packed sequences, and questions to answer."""

import dataclasses
import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tidar_jax.config.data import PREPARED, Source
from tidar_jax.config.errors import require
from tidar_jax.config.training import TrainConfig
from tidar_jax.data import arithmetic
from tidar_jax.data.documents import Document, Question, RowEncoder
from tidar_jax.data.pieces import Piece, pieces_of, rows_of
from tidar_jax.data.sequences import write_sequences
from tidar_jax.data.store import Job
from tidar_jax.text.files import Row, read_json
from tidar_jax.text.tokenizer import Tokenizer

QUESTIONS_IN_GROUP = 2048  # which one process answers
_ROWS_AT_ONCE = 128


def store_of(config: TrainConfig) -> Path:
    return Path(config.data.prepared or Path(config.output_dir) / PREPARED).expanduser()


def tokenising_jobs(
    config: TrainConfig, source: Source, tokenizer: Tokenizer, template_args: Mapping[str, Any]
) -> list[Job]:
    data, can_respond = config.data, not config.architecture
    settings = template_args, source.fields, data.sequence_length, data.skip_long_rows, can_respond
    encoder, inputs = RowEncoder(tokenizer, *settings), [tokenizer.fingerprint, *settings]
    draw = data.rows_per_file, config.seed if data.rows_per_file else 0

    def job(piece: Piece) -> Job:
        def make(folder: Path) -> dict[str, Any]:
            files = [(str(file.path), rows_of(file, piece.span, *draw)) for file in piece.files]
            return _tokenise(encoder, files, folder, may_be_empty=piece.span.start > 0)

        return Job([inputs, piece.contents, piece.span, draw], make)

    jobs = [job(piece) for piece in pieces_of(source.files, store_of(config), divide=data.rows_per_file is None)]
    if problems := arithmetic.problems(data.arithmetic_problems, config.seed):
        name = "data.arithmetic_problems"
        rows = [Row({"prompt" if can_respond else "text": problem}, name) for problem in problems]
        plain = dataclasses.replace(encoder, columns={})
        jobs.append(Job([inputs, problems], functools.partial(_tokenise, plain, [(name, rows)])))
    return jobs


def read_questions(folder: Path, group: int) -> list[Question]:
    return [Question(*question) for question in read_json(folder / f"questions-{group}.json")]


def _tokenise(
    encoder: RowEncoder, files: Iterable[tuple[str, Iterable[Row]]], folder: Path, may_be_empty: bool = False
) -> dict[str, Any]:
    counts, questions, groups = Counter[str](), list[Question](), list[int]()

    def close_group() -> None:
        (folder / f"questions-{len(groups)}.json").write_text(json.dumps(questions), encoding="utf-8")
        groups.append(len(questions))
        questions.clear()

    def documents(name: str, rows: Iterable[Row]) -> Iterator[Document]:
        seen = Counter[str]()
        for some in itertools.batched(rows, _ROWS_AT_ONCE):
            for example in threads.map(encoder, some):
                seen.update(rows=1, cut=example.is_cut, skipped=not (example.documents or example.question))
                yield from example.documents
                questions.extend([example.question] if example.question else [])
                if len(questions) == QUESTIONS_IN_GROUP:
                    close_group()
        if not may_be_empty:  # as the end of a divided file may be
            require(seen["rows"], f"{name} has no rows")
            require(seen["rows"] > seen["skipped"], f"{name} has no targets: no text or assistant's turn to train on")
        counts.update(seen)

    with ThreadPoolExecutor() as threads:  # the tokenizer lets go of the interpreter's lock
        stream = (document for name, rows in files for document in documents(name, rows))
        written = write_sequences(folder, stream, encoder.length)
    if questions:
        close_group()
    return {**(counts + written), "questions": groups}
