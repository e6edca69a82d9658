"""Each family's way of calling a tool."""

import re

import pytest

from tidar_jax.serving.tool_calls import OPENING_TOKENS, certain_text, split_calls

SCHEMAS = {"tide": {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}}
ARGUMENTS = '{"port": "12", "days": 2}'
CALL = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
TAGS = "<function=tide>\n<parameter=port>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("spelled", "content", "count"),
    [
        pytest.param(
            f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "Wait.", 2, id="Qwen"
        ),
        pytest.param(f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2, id="SmolLM2"),
        pytest.param(CALL.replace("arguments", "parameters"), "", 1, id="Llama 3"),
        pytest.param(f"[TOOL_CALLS] [{CALL}]", "", 1, id="Mistral"),
        pytest.param(
            f"Wait.[TOOL_CALLS]tide[ARGS]{ARGUMENTS}[TOOL_CALLS]tide[ARGS]{ARGUMENTS}", "Wait.", 2, id="Ministral"
        ),
        pytest.param(f"<tool_call>\n{TAGS}\n</tool_call>", "", 1, id="Nemotron"),
        pytest.param(
            "Wait." + '<|tool_call>call:tide{days:2,port:<|"|>12<|"|>}<tool_call|>' * 2, "Wait.", 2, id="Gemma 4"
        ),
    ],
)
def test_calls_are_parsed_and_none_of_them_is_streamed_as_text(spelled, content, count):
    text = re.sub(r"\[TOOL_CALLS]|\[ARGS]|<\|.*?>|<tool_call\|>", "", spelled)
    assert split_calls(text, spelled, SCHEMAS) == (content, [("tide", {"port": "12", "days": 2})] * count)
    streamed = re.split("|".join(map(re.escape, OPENING_TOKENS)), spelled)[0]
    assert all(content.startswith(certain_text(streamed[:end])) for end in range(len(streamed) + 1))
    assert certain_text(streamed) == content


def test_gemmas_strings_may_look_like_its_syntax():
    spelled = '<|tool_call>call:tide{o:{a b:[1,true,<|"|>{x:"\n,y:<|"|>]}}<tool_call|><|tool_response>'
    assert split_calls("", spelled, SCHEMAS) == ("", [("tide", {"o": {"a b": [1, True, '{x:"\n,y:']}})])


@pytest.mark.parametrize(
    "text",
    [
        "Hello <b>",
        '{"name": "Ann"}',
        "[1]",
        "[]",
        "7",
        f"<tool_call>{CALL[:-3]}",
        CALL.replace("tide", "rm"),
        CALL.replace("2}", "NaN}"),
        "[" * 10**5,
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_text(text):
    assert split_calls(text, text, SCHEMAS) == (text, [])
