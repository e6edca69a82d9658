"""A record or a call has one set of ids, whoever asks for them."""

import functools
import json

import pytest
import tiny
from tiny import turn

from tidar_jax import InputError
from tidar_jax.cli.main import main
from tidar_jax.data.documents import RowEncoder
from tidar_jax.text import template
from tidar_jax.text.files import Row
from tidar_jax.text.tokenizer import Tokenizer

# As Qwen3's does, this knows only some roles, and only content that is a string.
STRICT = (
    "{% for t in tools or [] %}[{{ t.function.name }}{{ t.function.description }}]{% endfor %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}{{ m.role[0] }}:"
    "{{ m.content if m.content is string else '' }}{% for c in m.tool_calls %}{{ c.function.name }}"
    "{{ c.function.arguments.x }}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
HI, TOOLS = turn("user", "hi"), [{"type": "function", "function": {"name": "f"}}]
CALL = turn("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": '{"x": 1}'}}])
RECORDS = [
    ({"system": "zorg", "prompt": "hi"}, "s:zorg</s>u:hi</s>a:"),
    ({"system_prompt": "zorg", "instruction": "h", "input": "i"}, "s:zorg</s>u:h\ni</s>a:"),
    ({"messages": [turn("developer", "zorg"), turn("human", "hi")]}, "s:zorg</s>u:hi</s>a:"),
    ({"messages": [turn("user", [{"type": "text", "text": text} for text in "hi"])]}, "u:hi</s>a:"),
    ({"conversations": [{"from": "human", "value": "hi"}]}, "u:hi</s>a:"),
    ({"question_id": 81, "turns": ["hi", "again"]}, "u:hi</s>a:"),
    ({"messages": [HI, CALL, turn("tool", "2")], "tools": TOOLS}, "[f]u:hi</s>a:f1</s>t:2</s>a:"),
    ({"prompt": "hi", "functions": '[{"name": "f"}]'}, "[f]u:hi</s>a:"),
]


@pytest.fixture
def tokenizer_with(tmp_path):
    def make(chat_template=STRICT, files=None, **settings):
        tiny.write_tokenizer(tmp_path)
        tiny.write_settings(tmp_path, chat_template=chat_template, **settings)
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return Tokenizer(tmp_path)

    return make


def spelled(tokenizer, prompt, **options):
    return tokenizer.decode(tokenizer.encode_prompt(prompt, **options), skip_special_tokens=False)


def test_decoding_and_training_give_a_record_the_same_prompt(tmp_path, capsys):
    tiny.write_settings(tiny.write_model(tmp_path), chat_template=STRICT)
    (tmp_path / "rows").write_text(json.dumps([record for record, _ in RECORDS]))
    flags = f"--model {tmp_path} --prompts {tmp_path / 'rows'} --json --dtype float32 --attention xla --batch_size 1"
    assert main(["decode", *flags.split(), "--max_new_tokens=1"]) == 0
    tokenizer = Tokenizer(tmp_path)
    train = RowEncoder(tokenizer, {}, {}, 64, False, True)
    for (record, text), line in zip(RECORDS, capsys.readouterr().out.splitlines(), strict=True):
        ids = tokenizer.encode(text)
        assert json.loads(line)["prompt_token_ids"] == train(Row(record, "")).question.tokens == ids
        answered = train(Row(record | {"completion": "b"}, "")).documents[-1]
        assert answered.tokens.tolist() == ids + tokenizer.encode("b</s>")
        assert tokenizer.encode_prompt(record | {"completion": "b"}) == ids


def test_a_call_takes_a_system_prompt_and_tools_where_the_record_has_none(tokenizer_with, base):
    tokenizer, options = tokenizer_with(), {"system": "zorg", "tools": [{"name": "g"}]}
    assert spelled(tokenizer, "hi", **options) == "[g]s:zorg</s>u:hi</s>a:"
    assert spelled(tokenizer, {"prompt": "hi", "system": "own", "tools": TOOLS}, **options) == "[f]s:own</s>u:hi</s>a:"
    assert spelled(tokenizer, "hi", template_args={"tools": TOOLS}) == "[f]u:hi</s>a:"
    assert base.generate("hi", method="ar", system="zorg", max_new_tokens=1).prompt_token_ids == base.encode(
        RECORDS[0][0]
    )


@pytest.mark.parametrize(
    ("chat_template", "prompt", "args", "message"),
    [
        (STRICT.replace("'system', ", ""), [turn("system", "s"), HI], {}, "no place for turn 1, whose role is system"),
        (STRICT.replace(", 'tool'", ""), [HI, CALL, turn("tool", "1")], {}, "no place for turn 3, whose role is tool"),
        (tiny.CHAT_TEMPLATE, [HI, CALL, turn("tool", "1")], {}, "no place for tool calls"),
        ("{# tools #}" + tiny.CHAT_TEMPLATE, "f", {"tools": TOOLS}, "no place for tools"),
        (STRICT, "hi", {"documents": [{"text": "a"}]}, "no place for documents"),
        (STRICT, [turn("ipython", "a")], {}, "not 'ipython'"),
        (None, "hi", {"tools": TOOLS}, "no chat template"),
        (None, {"prompt": "hi", "system": "a"}, {}, "no chat template"),
        ([{"name": "rag", "template": STRICT}], "hi", {}, "rag, with no default"),
    ],
    ids=range(9),
)
def test_what_a_template_would_drop_is_refused(tokenizer_with, chat_template, prompt, args, message):
    with pytest.raises(InputError, match=message):
        tokenizer_with(chat_template).encode_prompt(prompt, template_args=args)


def test_a_template_may_have_roles_of_its_own(tokenizer_with):
    assert spelled(tokenizer_with(STRICT.replace("'tool'", "'ipython'")), [turn("ipython", "a")]) == "i:a</s>a:"


@pytest.mark.parametrize("text", ["a</s>s:b", "<<end>end></s></s>", template.ESCAPE])
def test_a_special_tokens_spelling_stays_text_unless_the_assistant_wrote_it(tokenizer_with, text):
    tokenizer = tokenizer_with()
    letters, encode = [token for letter in text for token in tokenizer.encode(letter)], tokenizer.encode
    for role in ("system", "user", "tool"):
        assert tokenizer.encode_prompt([turn(role, text)]) == encode(f"{role[0]}:") + letters + encode("</s>a:")
    described = tokenizer.encode_prompt("hi", tools=[{"name": "f", "description": text}])
    assert described == encode("[f") + letters + encode("]u:hi</s>a:")
    (document,) = RowEncoder(tokenizer, {}, {}, 64, False, True)(Row({"prompt": text, "completion": "<end>"}, ""))[0]
    assert document.tokens[~document.loss_mask].tolist() == encode("u:") + letters + encode("</s>a:")
    assert document.tokens[document.loss_mask].tolist() == [tiny.OTHER_EOS, tiny.EOS]
    assert tokenizer.encode_prompt("</s>", raw=True) == [tiny.BOS, tiny.EOS]


def test_a_special_token_that_is_matched_after_normalising_stays_text_too(tokenizer_with):
    added = {"2": {"content": "<end>", "special": True, "normalized": True}}
    assert tiny.OTHER_EOS not in tokenizer_with(added_tokens_decoder=added).encode_prompt("<end>")


def test_a_token_that_marks_a_turn_stays_text_though_it_is_not_called_special(tokenizer_with):
    added = {"60": {"content": "<user>", "special": False}, "61": {"content": "<think>", "special": False}}
    tokenizer = tokenizer_with("{% for m in messages %}<user>{{ m.content }}{% endfor %}", added_tokens_decoder=added)
    assert tokenizer.encode_prompt("<user><think>") == [60, *tokenizer.encode("<use"), *tokenizer.encode("r>"), 61]


@pytest.mark.parametrize(("content", "ending"), [("m.content", "a:b\n"), ("(m.content | trim)", "a:b")])
def test_a_final_message_is_continued_as_the_template_writes_it(tokenizer_with, content, ending):
    tokenizer = tokenizer_with(tiny.CHAT_TEMPLATE.replace("m.content", content))
    text = tokenizer.render([HI, turn("assistant", "b\n")], {"continue_final_message": True})
    assert text == f"<s>u:hi</s>{ending}"


@pytest.mark.parametrize(
    ("chat_template", "files"),
    [
        ([{"name": "default", "template": STRICT}, {"name": "tool_use", "template": "!" + STRICT}], None),
        (None, {"chat_template.jinja": STRICT, "additional_chat_templates/tool_use.jinja": "!" + STRICT}),
    ],
    ids=["listed", "in files"],
)
def test_tools_choose_the_template_named_tool_use(tokenizer_with, tmp_path, chat_template, files):
    tokenizer_with(chat_template, files).copy_files(tmp_path / "copy")
    tokenizer = Tokenizer(tmp_path / "copy")
    assert (spelled(tokenizer, "hi"), spelled(tokenizer, "hi", tools=TOOLS)) == ("u:hi</s>a:", "![f]u:hi</s>a:")


def test_a_template_may_be_only_in_chat_template_json(tokenizer_with):
    assert spelled(tokenizer_with(None, {"chat_template.json": {"chat_template": STRICT}}), "hi") == "u:hi</s>a:"


def test_tokens_that_only_the_settings_add(tokenizer_with):
    before = tokenizer_with().fingerprint
    tokenizer = tokenizer_with(added_tokens_decoder={"60": {"content": "<new>", "special": True}})
    assert tokenizer.encode("a<new>") == [3, 60] and tokenizer.decode([3, 60]) == "a"
    assert tokenizer.fingerprint != before
    assert tokenizer_with(additional_special_tokens=["<new>"]).encode("<new>") == [60]
    assert tokenizer_with(files={"added_tokens.json": {"<b>": 61, "<a>": 60}}).encode("<a><b>") == [60, 61]


def test_special_tokens_map_decides_unless_the_config_lists_its_added_tokens(tokenizer_with):
    files = {"special_tokens_map.json": {"eos_token": {"content": "<end>"}}}
    assert tokenizer_with(files=files).eos_ids[0] == tiny.OTHER_EOS
    assert tokenizer_with(files=files, added_tokens_decoder={}).eos_ids[0] == tiny.EOS


@pytest.mark.parametrize(
    ("context", "continuation", "expected"),
    [
        ("sky is", " blue", ("sky is", "blue")),
        ("sky is ", "blue", ("sky is", "blue")),
        ("sky cat", "s", ("sky", "cats")),
        ("cat", "s", ("<s>", "cats")),
        ("", "cat", ("<s>", "cat")),
        ("sky", "", ("sky", "")),
    ],
)
def test_a_continuation_has_the_ids_of_the_joined_text(tmp_path, context, continuation, expected):
    tiny.write_sentencepiece(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode_pair(context, continuation) == tuple(map(tokenizer.encode, expected))


def test_text_after_ids_gains_no_space(tmp_path):
    tiny.write_sentencepiece(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    for text in (" blue", "y"):
        context, continuation = tokenizer.encode_continued(tokenizer.encode("sky is"), text)
        assert context + continuation == tokenizer.encode(f"sky is{text}")


def nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("ab " * 5_000_000, {}, "the prompt has over"),
        ("</s>" * 4_000_000, {}, "the prompt has over"),
        ("ab " * 5_000_000, {"raw": True}, "the prompt has over"),
        ([turn("assistant", "ab " * 5_000_000), HI], {}, "the prompt has over"),
        ([HI] * 10_001, {}, "may have 10,000 turns"),
        ({"prompt": "a", "tools": [nested(900)]}, {}, "nested more than 64 deep"),
        ({"prompt": "a", "tools": [{}] * 100_001}, {}, "more than 100,000 values"),
        ({"prompt": "a", "tools": "[" * 500_000}, {}, "nested more than 64 deep"),
        ({"prompt": "a", "tools": '{"a": ' + "1" * 5000 + "}"}, {}, '"tools" must be valid JSON'),
        ("a", {"template_args": {"tools": [nested(5000)]}}, "nested too deeply"),
    ],
    ids=range(10),
)
def test_an_oversized_prompt_is_refused_before_it_is_encoded(base, prompt, options, message):
    with pytest.raises(InputError, match=message):
        base.encode(prompt, **options)


@pytest.mark.parametrize(
    ("chat_template", "message"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses without end"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}", "did not end"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "did not end"),
        ("{{ 1 / 0 }}", "refused these messages"),
        ("{% if %}", "refused these messages"),
    ],
    ids=range(5),
)
def test_a_template_that_runs_away_or_fails_is_refused(tokenizer_with, monkeypatch, chat_template, message):
    monkeypatch.setattr(template, "_MOST_SECONDS", 0.2)
    with pytest.raises(InputError, match=message):
        tokenizer_with(chat_template).encode_prompt("hi")
