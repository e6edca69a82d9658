"""The commands."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import tidar_jax
from tidar_jax.cli.main import main

ROOT = Path(__file__).parents[2]
FIELDS = "text token_ids prompt_token_ids finish_reason forwards tokens_per_pass rows_per_pass"


@pytest.fixture
def decode(folder, capsys):
    def run(*arguments):
        status = main(["decode", "--model", str(folder), "--dtype", "float32", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_json_lines_come_in_input_order(decode, base, tmp_path):
    rows = [{"prompt": "one"}, {"messages": [{"role": "user", "content": "two"}]}, {"prompt": "one", "seed": 4}]
    (tmp_path / "rows").write_text(json.dumps(rows))
    flags = "--json --temperature 2 --stop e --stop [a] --max_new_tokens 50"
    status, out, err = decode("--prompts", tmp_path / "rows", *flags.split())
    lines = [json.loads(line) for line in out.splitlines()]
    expected = base.generate(
        ["one", "two", "one"],
        method="ar",
        temperature=2,
        stop=["e", "[a]"],
        max_new_tokens=50,
        seed=lines[0]["seed"],
        seeds=[None, None, 4],
    )
    assert status == 0 and "drafts by lookup" in err
    assert [line["token_ids"] for line in lines] == [result.token_ids for result in expected]
    assert list(lines[0]) == [*FIELDS.split(), "prefill_seconds", "decode_seconds", "seed"]
    assert lines[2]["seed"] == 4


@pytest.mark.parametrize("prompt", ["null", "12", "[1, 2]", "a: b", "0.50", "-1 + 2?"])
def test_a_prompt_is_never_read_as_yaml(decode, base, prompt):
    _, out, _ = decode("--prompt", prompt, "--json", "--max_new_tokens", 1, "--template_args", '{"think": false}')
    assert json.loads(out)["prompt_token_ids"] == base.encode(prompt, template_args={"think": False})


def test_control_codes_do_not_reach_the_terminal(decode, base, monkeypatch):
    monkeypatch.setattr(tidar_jax, "load", lambda *_, **__: tiny.reciting(base, base.tokenizer.encode("a\x1b[2j")))
    assert decode("--prompt", "a", "--raw", "--max_new_tokens", 4)[1] == "\\x1b[2j\n"


def test_a_result_shows_itself_by_pass_with_its_text_escaped(base):
    result = tiny.reciting(base, base.tokenizer.encode("a<b>")).generate("a", raw=True, max_new_tokens=3)
    assert result.text_per_pass == ["<", "b", ">"]
    assert re.findall(r'title="pass \d"[^>]*>(.*?)</span>', result._repr_html_()) == ["&lt;", "b", "&gt;"]


def test_a_system_prompt_goes_to_conversations_that_have_none(decode, base, tmp_path):
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    (tmp_path / "rows").write_text(json.dumps([{"prompt": "a"}, {"messages": own}]))
    out = decode("--prompts", tmp_path / "rows", "--system", "given", "--json", "--max_new_tokens", 1)[1]
    prompts = [base.tokenizer.decode(json.loads(line)["prompt_token_ids"]) for line in out.splitlines()]
    assert prompts == ["s:givenu:aa:", "s:ownu:ba:"]


def test_chat_remembers(decode, base, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n\nmore\n"))
    reciter, asked = tiny.reciting(base, [*base.tokenizer.encode(":ok"), tiny.EOS]), []
    render = base.tokenizer.template.render
    monkeypatch.setattr(
        base.tokenizer.template, "render", lambda messages, args: asked.append(messages) or render(messages, args)
    )
    monkeypatch.setattr(tidar_jax, "load", lambda *_, **__: reciter)
    assert decode()[:2] == (0, "ok\nok\n")
    assert [message["content"] for message in asked[-1]] == ["hi", "ok", "more"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prompt a --temperature -1", "temperature must be at least 0"),
        ("--prompt a --method fast", "anchor_lw"),
        ("--prompt a --tempurature 1", "tempurature"),
        ("--prompt a --prompts b", "not both"),
        ("--prompts absent.jsonl", "cannot read absent.jsonl"),
        ("--prompt a --attention mosaic", "attention mosaic needs"),
        ("--prompt a --step 3", "training run"),
        ("--prompt " + "a" * 300, "this model takes 1 to 255"),
    ],
)
def test_bad_flags_get_one_message(decode, arguments, message):
    status, out, err = decode(*arguments.split())
    assert (status, out, err.count("error: ")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stepz: 3", "stepz"),
        ("steps: 0", "steps must be at least 1"),
        ("drafter: 3", "drafter takes settings"),
        ("drafter: {block_size: one}", "block_size"),
        ("data: {sequence_length: 64}", "c.yaml, line 3: data is given twice"),
        ("optimizer:\n  clip_norm:", "line 4: clip_norm has no value"),
    ],
)
def test_bad_configs_get_one_message(tmp_path, capsys, line, message):
    (tmp_path / "c.yaml").write_text(f"model: m\ndata: {{files: [f]}}\n{line}\n")
    assert main(["train", "--config", str(tmp_path / "c.yaml")]) == 1
    assert message in capsys.readouterr().err


def test_a_config_reads_like_a_clean_one_and_flags_override_it(tmp_path, monkeypatch):
    text = "\ufeffmodel: m\r\n\r\ndata:\r\n  files: [my 文件]\r\noptimizer: {learning_rate: 1e-5}"
    (tmp_path / "c.yaml").write_bytes(text.encode())
    seen = []
    monkeypatch.setattr(tidar_jax, "train", seen.append)
    assert main(["train", "--config", str(tmp_path / "c.yaml"), "--drafter.block_size", "8"]) == 0
    config = seen[0]
    assert (config.data.files, config.optimizer.learning_rate, config.drafter.block_size) == (("my 文件",), 1e-5, 8)


@pytest.mark.parametrize("script", ["train.py", "decode.py"])
def test_help_does_not_import_jax(script):
    done = subprocess.run([sys.executable, "-X", "importtime", ROOT / script, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "--batch_size" in done.stdout
    assert " jax\n" not in done.stderr and " jsonargparse\n" in done.stderr


@pytest.mark.slow
def test_the_tiny_config_trains_and_decodes(tmp_path):
    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout

    report = run("train.py", "--config", "configs/tiny.yaml", "--output_dir", tmp_path, "--evaluation.compare", "true")
    assert "Outputs match in bfloat16 on 2 of 2 unseen prompts" in report
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 60 and losses[-1] < 0.7 * losses[0]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3
    flags = [
        "--model",
        tmp_path,
        "--prompt",
        "Maya has",
        "--raw",
        "--json",
        "--max_new_tokens",
        "20",
        "--dtype",
        "float32",
    ]
    plain, drafted = (json.loads(run("decode.py", *flags, "--method", method)) for method in ("ar", "tidar"))
    assert plain["token_ids"] == drafted["token_ids"]
