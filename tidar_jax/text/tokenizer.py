"""A Hugging Face folder's tokenizer, chat template and end-of-sequence ids.

This is the only file that calls tokenizers. It serves both 1.0 and 0.23, which transformers still requires.
"""

import hashlib
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, cast

import jinja2
import jinja2.sandbox
import numpy as np
import tokenizers
from jaxtyping import Bool

from tidar_jax.config.errors import InputError, require
from tidar_jax.text.files import read_json, read_text
from tidar_jax.text.prompts import Messages, Prompt, is_messages, is_token_ids

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
_TEMPLATE_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
_IS_0_23 = tokenizers.__version__.startswith("0.")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        definition = read_text(folder / "tokenizer.json")
        try:
            self._backend = _compile(definition)
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
        self.vocab_size: int = self._backend.get_vocab_size()
        self._settings = self._optional("special_tokens_map.json") | self._optional("tokenizer_config.json")
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """Every id that the tokenizer or either config calls an end. The first ends training documents."""
        ids = [self._backend.token_to_id(self._special_tokens.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            listed = self._optional(name).get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    @property
    def bos_id(self) -> int | None:
        return self._backend.token_to_id(self._special_tokens.get("bos_token", ""))

    @cached_property
    def chat_template(self) -> str | None:
        if (path := self.folder / "chat_template.jinja").exists():
            return read_text(path)
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return {named["name"]: named["template"] for named in template}.get("default")
        return template

    @cached_property
    def fingerprint(self) -> str:
        """Changes when any text would get other ids."""
        settings = json.dumps([self.chat_template, self._special_tokens, self.eos_ids], sort_keys=True)
        return hashlib.sha256((self.folder / "tokenizer.json").read_bytes() + settings.encode()).hexdigest()[:16]

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """A text that begins with its own BOS gets no second one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        has_bos = (bos := self._special_tokens.get("bos_token")) and text.startswith(bos)
        # Unlike 0.23's `encode`, this lets other threads run.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens and not has_bos)[0].ids

    def encode_with_mask(
        self, text: str, spans: Iterable[tuple[int, int]]
    ) -> tuple[list[int], Bool[np.ndarray, " tokens"]]:
        """The ids, and which of them hold any part of these spans of characters, which must be in order.

        tokenizers 1.0 gives no offsets, and decoding cannot rebuild them: it undoes neither normalisation nor the
        splitting of a character. So places are measured in the text's spelling, its tokens' names joined, which is
        the same however the text is split.
        """
        ids, cuts = self.encode(text), [cut for span in spans for cut in span]
        composed = unicodedata.normalize("NFC", text)
        if composed != text and self.encode(composed) == ids:  # as Qwen's does, it joins accents to their letters
            text, cuts = composed, [len(unicodedata.normalize("NFC", text[:cut])) for cut in cuts]
        names = list(map(self._backend.id_to_token, ids))
        edges, mask = np.cumsum([0, *map(len, names)]), np.zeros(len(ids), bool)
        for start, stop in itertools.batched(self._places_in_spelling(text, "".join(names), cuts), 2):
            mask |= (edges[1:] > start) & (edges[:-1] < stop)
        return ids, mask

    def _places_in_spelling(self, text: str, spelling: str, cuts: Iterable[int]) -> Iterator[int]:
        """Each cut falls where the spelling of the text before it ends. Piece by piece, that takes linear time."""

        def spell(part: str) -> str:
            return "".join(map(self._backend.id_to_token, self.encode(part)))

        place = 0
        for last, cut in itertools.pairwise([0, *cuts]):
            piece = spell(text[last:cut])
            # SentencePiece puts a space before a piece on its own, which goes unnoticed if the piece is all spaces.
            if spelling.startswith(piece, place) and not text[last:cut].isspace():
                place += len(piece)
            else:
                place = len(os.path.commonprefix([spelling, spell(text[:cut])]))  # noqa: RUF071 (not paths)
            yield place

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def decode_stream(self) -> Callable[[int], str | None]:
        """A function from each next token to the text that it adds, or to None in the middle of a character."""
        if _IS_0_23:
            return partial(tokenizers.decoders.DecodeStream(skip_special_tokens=True).step, self._backend)  # type: ignore[call-arg]
        return self._backend.decode_stream(skip_special_tokens=True).step

    def encode_prompt(
        self, prompt: Prompt, *, raw: bool = False, template_args: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Text becomes a user's turn, unless `raw` or the model has no chat template."""
        if isinstance(prompt, str):
            require(prompt, "the prompt is empty")
            if raw or self.chat_template is None:
                return self.encode(prompt, add_special_tokens=True)
            prompt = [{"role": "user", "content": prompt}]
        if is_token_ids(prompt):
            ids = [int(token) for token in cast(Sequence[int], prompt)]
            known = min(ids) >= 0 and max(ids) < self.vocab_size
            require(known, f"token ids must be between 0 and {self.vocab_size - 1}")
            return ids
        require(is_messages(prompt), "a prompt is text, a list of messages with roles, or a list of token ids")
        require(not raw, "messages need the chat template, which raw turns off")
        # The template writes its own BOS, so the tokenizer must not add another.
        return self.encode(self.render(cast(Messages, prompt), template_args or {}))

    def render(self, messages: Messages, template_args: Mapping[str, Any]) -> str:
        """A conversation as text, ending where the assistant's next turn begins."""
        require(self.chat_template, f"{self.folder} has no chat template, so give text and not messages")
        for role in (message["role"] for message in messages):  # many templates drop a turn whose role they do not know
            require(re.fullmatch("[a-z_]+", str(role)), f"a role is a lower-case word, such as user, and not {role!r}")
        variables = {**self._special_tokens, **_TEMPLATE_DEFAULTS, **template_args}
        try:
            return self._compiled_template.render(variables, messages=messages)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refused these messages: {error}") from None

    @cached_property
    def _compiled_template(self) -> jinja2.Template:
        """The template in a sandbox, with the helpers that transformers gives to templates."""

        def raise_exception(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
        sandbox.globals["raise_exception"] = raise_exception
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        # transformers' own {% generation %} block only marks text, so any block that keeps its body will do.
        return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", self.chat_template or ""))

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self.folder / name).exists() else {}


def _compile(definition: str) -> Any:
    """What encodes and decodes, without any truncation or padding that the file asks for."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    if _IS_0_23:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()
