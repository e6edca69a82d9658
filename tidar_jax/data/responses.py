"""The base model's own responses to prompts, kept in a file so that each is written once."""

import contextlib
import functools
import json
import random
import re
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import filelock

from tidar_jax.api import Model
from tidar_jax.config.errors import require
from tidar_jax.config.training import DataConfig
from tidar_jax.data.documents import Document, Question
from tidar_jax.data.store import digest
from tidar_jax.decoding.engine import LONGEST_RUN
from tidar_jax.text.prompts import Messages

SAMPLED_TEMPERATURE = 0.8
_LINE_START = b'{"key": "0000000000000000", "text": "'


def require_response_file(path: Path) -> None:
    """Responses are added only to a file that is new, or begins as ours do, perhaps cut short."""
    if path.exists():
        with path.open("rb") as file:
            head = file.readline(len(_LINE_START)).rstrip()
        is_ours = _LINE_START.startswith(re.sub(rb'(?<=^{"key": ")[0-9a-f]*', lambda key: b"0" * len(key[0]), head))
        require(is_ours and (head or not path.stat().st_size), f"{path} is not a file of responses")


class ResponseFile:
    """JSON Lines that any number of processes add to. Only where each line starts is held in memory."""

    def __init__(self, path: Path) -> None:
        require_response_file(path)
        self._path, self._lock = path, filelock.FileLock(f"{path}.lock")
        self._starts: dict[str, int] = {}
        self._unwritten: list[str] = []
        self._seen = 0

    def find(self, keys: Sequence[str]) -> dict[str, list[int]]:
        if not self._path.exists():
            return {}
        with self._lock, self._path.open("rb") as file:
            file.seek(self._seen)
            for line in file:
                with contextlib.suppress(ValueError):  # a process that was killed may have left half a line
                    self._starts.setdefault(json.loads(line)["key"], self._seen)
                self._seen += len(line)
            found = {}
            for key in self._starts.keys() & keys:
                file.seek(self._starts[key])
                found[key] = json.loads(file.readline())["token_ids"]
            return found

    def add(self, key: str, **fields: Any) -> None:
        """If another process is writing, this goes with the next one."""
        self._unwritten.append(json.dumps({"key": key, **fields}))
        with contextlib.suppress(filelock.Timeout):
            self.flush(blocking=False)

    def flush(self, blocking: bool = True) -> None:
        if self._unwritten:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock.acquire(blocking=blocking), self._path.open("a", encoding="utf-8") as file:
                # The line break comes first, to close any half line.
                file.write("\n" * bool(file.tell()) + "\n".join(self._unwritten))
            self._unwritten.clear()


class Responder:
    """`identity` tells this model's responses from those that another left in the same file.

    `model` may be a function that loads it, which is called only if a response is missing.
    """

    def __init__(self, model: Model | Callable[[], Model], identity: str, path: Path, config: DataConfig) -> None:
        self._source, self._identity, self._file, self._config = model, identity, ResponseFile(path), config

    @functools.cached_property
    def _model(self) -> Model:
        return (self._source() if callable(self._source) else self._source).on_cpu_kernels()

    def respond(self, prompts: Sequence[list[int]], on_done: Callable[[int], None]) -> list[list[int]]:
        """Whether and how a prompt is sampled follows from the prompt alone, so other runs can reuse it."""
        seeds = [int(digest(prompt), 16) for prompt in prompts]
        temperatures = [SAMPLED_TEMPERATURE * (seed / 2**64 < self._config.sampled_share) for seed in seeds]
        settings = self._identity, self._config.response_tokens
        keys = [digest([settings, *request]) for request in zip(prompts, temperatures, strict=True)]
        known = self._file.find(keys)
        missing = {key: index for index, key in enumerate(keys) if key not in known}
        on_done(len(keys) - len(missing))
        for temperature in sorted({temperatures[index] for index in missing.values()}):
            batch = [index for index in missing.values() if temperatures[index] == temperature]
            for update in self._model.updates(
                [prompts[index] for index in batch],
                seeds=[seeds[index] for index in batch],
                passes=LONGEST_RUN,
                method="ar",
                temperature=temperature,
                max_new_tokens=self._config.response_tokens,
                batch_size=self._config.response_batch_size,
            ):
                if result := update.result:
                    self._file.add(keys[batch[update.index]], text=result.text, token_ids=result.token_ids)
                    on_done(1)
        self._file.flush()
        known = self._file.find(keys)  # as filed, since another process may have answered one first
        return [known[key] for key in keys]


# Questions and the base model's responses, as documents. Some are asked after earlier exchanges, or about them.


Respond = Callable[[Sequence[list[int]]], list[list[int]]]


def answered(model: Model, questions: Sequence[Question], config: DataConfig, respond: Respond) -> list[Document]:
    questions = random.Random(0).sample(questions, len(questions))
    split = len(questions) - int(len(questions) * config.multi_turn_share)
    prompts = [question.tokens for question in questions[:split]]
    responses = respond(prompts)
    exchanges = [
        [{"role": "user", "content": question.text}, {"role": "assistant", "content": _text_of(model, response)}]
        for question, response in zip(questions[:split], responses, strict=True)
        if question.text
    ]
    for index, question in enumerate(questions[split:]):
        earlier = random.Random(index).sample(exchanges, min(len(exchanges), 64))
        prompts.append(_after_exchanges(model, question, earlier, config.sequence_length - config.response_tokens))
    prompts += _follow_ups(model, exchanges, config)
    pairs = zip(prompts, responses + respond(prompts[split:]), strict=True)
    return [Document.of(prompt, response).within(0, config.sequence_length) for prompt, response in pairs]


def _follow_ups(model: Model, exchanges: Sequence[Messages], config: DataConfig) -> list[list[int]]:
    """Requests about a response: as the conversation's next turn, or anew with the response as a passage."""
    lines = resources.files(__package__).joinpath("follow_ups.txt").read_text(encoding="utf-8").splitlines()
    templates, prompts = [line.replace("\\n", "\n") for line in lines if not line.startswith("#")], []
    for exchange in exchanges:
        question, passage = (message["content"] for message in exchange)
        chance = random.Random(question)  # so that a run on more prompts reuses these responses
        if chance.random() < config.follow_up_share:
            template = chance.choice(templates)
            request = {"role": "user", "content": template.format(question=question, passage=passage)}
            prompts.append(model.encode([request] if "{passage}" in template else [*exchange, request]))
    return [prompt for prompt in prompts if len(prompt) < config.sequence_length - config.response_tokens // 2]


def _text_of(model: Model, response: list[int]) -> str:
    """Decoding drops the special tokens, so any spelling of one that is left was written as text."""
    return model.tokenizer.template.escape(model.tokenizer.decode(response))


def _after_exchanges(model: Model, question: Question, exchanges: Sequence[Messages], room: int) -> list[int]:
    """The question, after as many of `exchanges` as fit in `room` tokens."""
    tokens = question.tokens
    messages: Messages = [{"role": "user", "content": question.text}]
    for exchange in exchanges if question.text else ():
        messages = [*exchange, *messages]
        if len(longer := model.encode(messages)) > room:
            break
        tokens = longer
    return tokens
