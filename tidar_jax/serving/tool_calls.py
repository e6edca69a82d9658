"""The calls in a model's answer, in the forms that the families' chat templates teach. Anything else is text."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# These are special tokens, and so are missing from the text.
_MISTRAL, _GEMMA = OPENING_TOKENS = "[TOOL_CALLS]", "<|tool_call>"
_TAG = "<tool_call>"


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def certain_text(text: str) -> str:
    """The start of an unfinished answer that can be no part of a call."""
    if text.lstrip()[:1] in ("{", "["):
        return ""
    text = text.partition(_TAG)[0]
    opening = max(size for size in range(len(_TAG)) if text.endswith(_TAG[:size]))
    return text[: len(text) - opening].rstrip()


def split_calls(text: str, spelled: str, schemas: Mapping[str, Any]) -> tuple[str, list[ToolCall]]:
    """An answer's content and its calls.

    Args:
        spelled: The answer with its special tokens.
        schemas: The parameters of each tool on offer, by name. An answer that calls any other is text.
    """
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        if _MISTRAL in spelled:
            content, *parts = spelled.split(_MISTRAL)
            calls = [call for part in parts for call in _mistral(part)]
        elif _GEMMA in spelled:
            before, *parts = spelled.split(_GEMMA)
            content = re.sub(
                r"<\|channel>|<channel\|>", "", before
            )  # around its reasoning, and missing from the text too
            calls = [_gemma(part) for part in parts]
        elif _TAG in text:
            content, *parts = text.split(_TAG)
            bodies, between = zip(*(part.split("</tool_call>") for part in parts), strict=True)
            content, calls = content + "".join(between), [call for body in bodies for call in _tagged(body, schemas)]
        else:  # Llama 3 writes the JSON alone
            content, calls = "", _from_json(text)
        if calls and all(call.name in schemas and isinstance(call.arguments, dict) for call in calls):
            return content.rstrip(), calls
    return text, []


def _from_json(text: str) -> list[ToolCall]:
    value = _loads(text)
    listed = value if isinstance(value, list) else [value]
    return [ToolCall(call["name"], call["arguments" if "arguments" in call else "parameters"]) for call in listed]


def _mistral(part: str) -> list[ToolCall]:
    """A list in JSON, or since Ministral 3, `name[ARGS]{...}`."""
    if named := re.fullmatch(r"\s*([\w.-]+)\[ARGS\](.*)", part, re.DOTALL):
        return [ToolCall(named[1], _loads(named[2]))]
    return _from_json(part)


def _gemma(part: str) -> ToolCall:
    """`call:name{...}`, in JSON but for bare keys and a token in place of each quotation mark."""
    call: Any = re.fullmatch(r"call:([\w.-]+)(\{.*\})<tool_call\|>\s*(<\|tool_response>)?", part, re.DOTALL)
    pieces = call[2].split('<|"|>')
    pieces[::2] = (re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", r'"\1":', piece) for piece in pieces[::2])
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return ToolCall(call[1], _loads("".join(pieces)))


def _tagged(body: str, schemas: Mapping[str, Any]) -> list[ToolCall]:
    """JSON, as Qwen and SmolLM2 write, or a tag for each parameter, as Nemotron does."""
    if not (function := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", body, re.DOTALL)):
        return _from_json(body)
    kinds, arguments = schemas[function[1]].get("properties", {}), {}
    for name, value in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.DOTALL):
        arguments[name] = value
        if kinds.get(name, {}).get("type", "string") != "string":
            with contextlib.suppress(ValueError):
                arguments[name] = _loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return [ToolCall(function[1], arguments)]


def _loads(text: str) -> Any:
    json.dumps(value := json.loads(text), allow_nan=False)  # Python reads NaN, which a client's JSON does not
    return value
