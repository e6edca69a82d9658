"""A row, tokenised: documents to train on, and perhaps a prompt for the base model to answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from tidar_jax.config.data import OPTIONAL_FIELDS
from tidar_jax.config.errors import InputError, require
from tidar_jax.text.chats import CHAT_FIELDS, messages_of, tools_of, without_nulls
from tidar_jax.text.files import Row
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.text.turns import Marked, assistant_turns

_IGNORED = -100  # the label of a token that is not a target, in Hugging Face's data sets


class Document(NamedTuple):
    tokens: Int[np.ndarray, " length"]
    is_target: Bool[np.ndarray, " length"]

    @classmethod
    def of(cls, context: Sequence[int], targets: Sequence[int]) -> Self:
        """A first token is never a target, since nothing comes before it."""
        tokens = np.array([*context, *targets], np.int32)
        return cls(tokens, np.arange(len(tokens)) >= max(1, len(context)))

    def within(self, start: int, length: int) -> "Document":
        is_target = self.is_target[start : start + length].copy()
        is_target[:1] = False
        stop = np.flatnonzero(is_target).max(initial=-1) + 1  # no target sees what follows the last one
        return Document(self.tokens[start : start + stop], is_target[:stop])


class Question(NamedTuple):
    tokens: list[int]
    text: str | None  # of a lone user's turn, which can also be asked after other exchanges


class Example(NamedTuple):
    documents: Sequence[Document] = ()
    question: Question | None = None
    is_cut: bool = False


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    template_args: Mapping[str, Any]
    columns: Mapping[str, str]
    length: int
    skip_long_rows: bool
    can_respond: bool

    def __call__(self, row: Row) -> Example:
        try:
            return self._fitted(*self._encode(self._chosen(row.fields)))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None

    def _chosen(self, row: dict[str, Any]) -> dict[str, Any]:
        fields = without_nulls(row)
        if (text := self.columns.get("text", "text")) in row:
            fields.setdefault(text, "")
        for name, column in self.columns.items():
            require(column in fields or name in OPTIONAL_FIELDS, f'expected "{column}", and found {sorted(fields)}')
        return {name: fields[column] for name, column in self.columns.items() if column in fields} or fields

    def _encode(self, fields: dict[str, Any]) -> tuple[list[Document], Question | None]:
        kinds = [kind for kind in ("input_ids", *CHAT_FIELDS) if kind in fields]
        require(len(kinds) < 2, f"the row has both {' and '.join(kinds)}; choose one with data.fields")
        if kinds == ["input_ids"]:
            return [self._given_ids(fields)], None
        if kinds:
            return self._chat(fields, kinds[0])
        require(
            "text" in fields,
            f"expected one of text, input_ids, {', '.join(CHAT_FIELDS)}, and found {sorted(fields)}; "
            "data.fields can name other columns",
        )
        require(isinstance(text := fields["text"], str), '"text" must be text')
        return [Document.of([], self._ended(text, add_special_tokens=True))] if text.strip() else [], None

    def _ended(self, text: str, add_special_tokens: bool = False) -> list[int]:
        tokens, ending = self.tokenizer.encode(text, add_special_tokens=add_special_tokens), self.tokenizer.eos_ids[:1]
        return tokens if tuple(tokens[-1:]) == ending else [*tokens, *ending]

    def _given_ids(self, fields: dict[str, Any]) -> Document:
        def column(name: str) -> Int[np.ndarray, " length"]:
            values = fields[name]
            require(isinstance(values, list) and set(map(type, values)) <= {int}, f'"{name}" must list integers')
            require(len(values) == len(fields["input_ids"]), f'"{name}" must be as long as "input_ids"')
            return np.array(values)

        tokens, size = column("input_ids"), self.tokenizer.vocab_size
        require(((tokens >= 0) & (tokens < size)).all(), f"token ids must be between 0 and {size - 1}")
        labels = column("labels") if "labels" in fields else tokens
        require(((labels == tokens) | (labels == _IGNORED)).all(), f"each label must be its own token, or {_IGNORED}")
        kept = column("attention_mask") != 0 if "attention_mask" in fields else slice(None)
        return Document(tokens[kept].astype(np.int32), (labels != _IGNORED)[kept])

    def _chat(self, fields: dict[str, Any], kind: str) -> tuple[list[Document], Question | None]:
        tokenizer, messages, args = self.tokenizer, messages_of(fields, kind), dict(self.template_args)
        is_open = messages[-1]["role"] in ("user", "tool")
        require(self.can_respond or not is_open, "a model with random weights cannot answer a prompt; add a completion")
        if tokenizer.chat_template is None and isinstance(fields.get("prompt"), str) and messages[0]["role"] == "user":
            prompt = tokenizer.encode_prompt(fields["prompt"])
            if is_open:
                return [], Question(prompt, None)
            require(len(messages) == 2, '"completion" must be text for a model with no chat template')
            return [Document.of(prompt, self._ended(messages[1]["content"]))], None
        require(tokenizer.chat_template, "this model has no chat template, so give text, or a prompt and completion")
        if tools := tools_of(fields):
            require("tools" in str(tokenizer.chat_template), "the row has tools, and this model's template takes none")
            args["tools"] = tools
        documents = [self._marked(marked) for marked in assistant_turns(tokenizer, messages, args)]
        lone_text = messages[0]["content"] if len(messages) == 1 and not tools else None
        question = Question(tokenizer.encode_prompt(messages, template_args=args), lone_text) if is_open else None
        return documents, question

    def _marked(self, marked: Marked) -> Document:
        tokens, is_target = self.tokenizer.encode_with_mask(marked.text, marked.spoken)
        return Document(np.array(tokens, np.int32), is_target)

    def _fitted(self, documents: list[Document], question: Question | None) -> Example:
        """Plain text goes on in further documents. Anything else would lose its prompt, and is cut short."""
        length = self.length
        documents = [document for document in documents if document.is_target[1:].any()]
        if len(documents) == 1 and (text := documents[0]).is_target[1:].all():
            return Example([text.within(start, length) for start in range(0, len(text.tokens) - 1, length - 1)])
        prompts = [int(first.is_target[1:].argmax()) + 1 for first in documents[:1]]
        longest = max([*prompts, len(question.tokens) if question else 0])
        if longest + 2 > length:
            problem = f"the prompt has {longest} tokens, which leaves no room in data.sequence_length {length}"
            require(self.skip_long_rows, f"{problem}; raise that, or set data.skip_long_rows")
            return Example()
        cut = [document.within(0, length) for document in documents]
        is_cut = any(document.is_target[length:].any() for document in documents)
        return Example([document for document in cut if len(document.tokens)], question, is_cut)
