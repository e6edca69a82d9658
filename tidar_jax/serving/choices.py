"""The engine's updates as OpenAI's choices: a piece for each update, and the whole once it has ended."""

import abc
import itertools
import json
import uuid
from collections.abc import Iterable
from typing import Any

from tidar_jax.decoding.requests import Result, Update
from tidar_jax.serving.requests import ChatBody
from tidar_jax.serving.tool_calls import OPENING_TOKENS, certain_text, split_calls
from tidar_jax.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice(abc.ABC):
    """One answer. `piece` is given each of its updates in turn."""

    def __init__(self, index: int, tokenizer: Tokenizer) -> None:
        self.index, self._tokenizer = index, tokenizer
        self.result: Result | None = None
        self.completion_tokens = 0

    @abc.abstractmethod
    def piece(self, update: Update) -> Json: ...

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> list[Json]:
        """The pieces that a stream starts with."""
        return []

    def _take(self, update: Update) -> None:
        self.result = update.result
        self.completion_tokens += len(update.token_ids)

    def _finish_reason(self) -> str | None:
        return self.result and ("stop" if self.result.finish_reason == "stop" else "length")  # type: ignore[return-value]

    def _name(self, token: int) -> str:
        try:
            return (data := self._tokenizer.token_bytes(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionChoice(Choice):
    """`echo` is the prompt as an update, to put before the answer. With `only_echo`, there is no answer."""

    def __init__(self, index: int, tokenizer: Tokenizer, echo: Update | None, only_echo: bool) -> None:
        super().__init__(index, tokenizer)
        self._echo, self._only_echo, self._pieces, self._offset = echo, only_echo, list[Json](), 0

    def piece(self, update: Update) -> Json:
        self._take(update._replace(token_ids=[]) if self._only_echo else update)
        updates, self._echo = [*filter(None, [self._echo]), *[update] * (not self._only_echo)], None
        self._pieces += (pieces := [{"text": each.text, "logprobs": self._logprobs(each)} for each in updates])
        return self._joined(pieces)

    def whole(self) -> Json:
        return self._joined(self._pieces)

    def _joined(self, pieces: list[Json]) -> Json:
        columns = [piece["logprobs"] for piece in pieces]
        return {
            "index": self.index,
            "text": "".join(piece["text"] for piece in pieces),
            "logprobs": columns[0] and {name: [x for each in columns for x in each[name]] for name in columns[0]},
            "finish_reason": "length" if self._only_echo else self._finish_reason(),
        }

    def _logprobs(self, update: Update) -> Json | None:
        if update.logprobs is None:
            return None
        tops, offsets = list[Json | None](), []
        for place, (token, logprob) in enumerate(zip(update.token_ids, update.logprobs, strict=True)):
            best = [*(update.top_logprobs[place] if update.top_logprobs else ()), (token, logprob)]
            tops.append(None if logprob is None else {self._name(each): value for each, value in best})
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))  # characters begun
        names = list(map(self._name, update.token_ids))
        return {"tokens": names, "token_logprobs": update.logprobs, "top_logprobs": tops, "text_offset": offsets}


class ChatChoice(Choice):
    """With tools on offer, whatever may be part of a call is held back until the answer has ended."""

    def __init__(self, index: int, tokenizer: Tokenizer, body: ChatBody) -> None:
        super().__init__(index, tokenizer)
        self._body, self._schemas = body, {tool.function.name: tool.function.parameters for tool in body.offered}
        self._text = self._content = ""
        self._calls, self._logprobs, self._is_calling = list[Json](), list[Json](), False

    def piece(self, update: Update) -> Json:
        self._take(update)
        self._text += update.text
        sent, self._content = len(self._content), self._content_so_far(update)
        delta: Json = {"content": self._content[sent:]}
        if self._calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(self._calls)]
        self._logprobs += (logprobs := self._entries(update))
        return self._choice(logprobs) | {"delta": delta}

    def opening(self) -> list[Json]:
        """With no token in it, since OpenAI's client would count that token's logprobs twice."""
        return [self._choice([]) | {"delta": {"role": "assistant", "content": ""}}]

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self._content, "refusal": None}
        if self._calls:
            message |= {"content": self._content or None, "tool_calls": self._calls}
        return self._choice(self._logprobs) | {"message": message}

    def _choice(self, entries: list[Json]) -> Json:
        reason = "tool_calls" if self._calls and self._finish_reason() == "stop" else self._finish_reason()
        logprobs = {"content": entries, "refusal": None} if self._body.logprobs else None
        return {"index": self.index, "logprobs": logprobs, "finish_reason": reason}

    def _content_so_far(self, update: Update) -> str:
        if not self._schemas:
            return self._text
        if not update.result:
            self._is_calling |= any(
                self._tokenizer.special_tokens.get(token) in OPENING_TOKENS for token in update.token_ids
            )
            return self._content if self._is_calling else certain_text(self._text)
        ids = [token for token in update.result.token_ids if token not in self._tokenizer.eos_ids]
        content, calls = split_calls(self._text, self._tokenizer.decode(ids, skip_special_tokens=False), self._schemas)
        for name, arguments in calls if self._body.parallel_tool_calls else calls[:1]:
            function = {"name": name, "arguments": json.dumps(arguments)}
            # Mistral's templates take only ids of nine letters and digits.
            self._calls.append({"id": uuid.uuid4().hex[:9], "type": "function", "function": function})
        return content

    def _entries(self, update: Update) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}

        tops: Iterable[Any] = update.top_logprobs or itertools.repeat([])
        return [
            entry(token, logprob) | {"top_logprobs": list(itertools.starmap(entry, top))}
            for token, logprob, top in zip(update.token_ids, update.logprobs or (), tops, strict=False)
            if token not in self._tokenizer.eos_ids
        ]
