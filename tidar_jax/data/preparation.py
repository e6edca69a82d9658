"""The slow work before training: tokenising, and having the base model answer prompts.

Every process that prepares the same config takes a share of what is missing, and returns when nothing is.
"""

import dataclasses
import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.progress import Progress

from tidar_jax.api import Model
from tidar_jax.config.errors import require
from tidar_jax.config.training import Source, TrainConfig
from tidar_jax.data.batches import write_sequences
from tidar_jax.data.documents import Document, Question, RowEncoder
from tidar_jax.data.responses import Responder, answered
from tidar_jax.data.sources import Piece, arithmetic_problems, pieces_of, rows_of, sources_of
from tidar_jax.data.store import Job, Result, digest, results
from tidar_jax.text.files import Row, read_json
from tidar_jax.text.tokenizer import Tokenizer

Parts = list[list[Result]]  # for each source


def tokenise(config: TrainConfig, tokenizer: Tokenizer, template_args: Mapping[str, Any], progress: Progress) -> Parts:
    jobs = [tokenising_jobs(config, source, tokenizer, template_args) for source in sources_of(config)]
    task = progress.add_task("tokenising", total=sum(map(len, jobs)), note="")
    return _by_source(config, jobs, lambda size: progress.update(task, completed=size))


def count_questions(parts: Parts) -> int:
    return sum(sum(part.summary["questions"]) for source in parts for part in source)


def answer(
    config: TrainConfig,
    parts: Parts,
    model: Model,
    identity: str,
    progress: Progress,
    load_responder: Callable[[], Model] | None = None,
) -> Parts:
    """`parts`, and the answers to their questions. `load_responder` gives the model that answers, if `model` cannot."""
    data, total = config.data, count_questions(parts)
    task = progress.add_task("responses", total=total, visible=total > 0, note="")
    identity = digest([identity, repr(model.transformer.config), model.tokenizer.eos_ids])
    settings = identity, data.response_tokens, data.sampled_share, data.multi_turn_share, data.follow_up_share

    @functools.cache
    def responder() -> Responder:
        path = config.responses_file
        progress.console.print(f"The model answers {total} prompts, kept in {path}", markup=False, soft_wrap=True)
        return Responder(load_responder or model, identity, path, data)

    def make(part: Result, group: int, folder: Path) -> dict[str, Any]:
        respond = functools.partial(responder().respond, on_done=lambda count: progress.advance(task, count))
        documents = answered(model, read_questions(part.folder, group), data, respond)
        return write_sequences(folder, documents, data.sequence_length)

    jobs = [
        [
            Job([part.folder.parent.name, group, settings], functools.partial(make, part, group), size)
            for part in source
            for group, size in enumerate(part.summary["questions"])
        ]
        for source in parts
    ]
    answers = _by_source(config, jobs, lambda size: progress.update(task, completed=size))
    return [written + generated for written, generated in zip(parts, answers, strict=True)]


def describe(config: TrainConfig, parts: Parts) -> str:
    """A line for each source."""
    lines = []
    for source, its_parts in zip(config.data.sources, parts, strict=True):
        names = "rows", "sequences", "tokens", "targets", "cut", "skipped"
        counts = Counter({name: sum(part.summary.get(name, 0) for part in its_parts) for name in names})
        listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        lines.append(f"{', '.join(source.files) or 'arithmetic problems'}: {listed}")
    return "\n".join(lines)


def _by_source(config: TrainConfig, jobs: Sequence[Sequence[Job]], on_done: Callable[[int], None]) -> Parts:
    done = iter(results(config.prepared_folder, [job for source in jobs for job in source], on_done))
    return [[next(done) for _ in source] for source in jobs]


# The first stage of preparing: each piece of the files becomes packed sequences, and questions to answer.


QUESTIONS_IN_GROUP = 2048  # which one process answers
_ROWS_AT_ONCE, _ROWS_IN_TASK = 128, 16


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

    jobs = [job(piece) for piece in pieces_of(source.files, config.prepared_folder, divide=data.rows_per_file is None)]
    if problems := arithmetic_problems(data.arithmetic_problems, config.seed):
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
            shares = threads.map(lambda share: [*map(encoder, share)], itertools.batched(some, _ROWS_IN_TASK))
            for example in itertools.chain.from_iterable(shares):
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
