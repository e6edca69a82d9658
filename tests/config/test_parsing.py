"""Settings that are oversized or oddly given, from files, flags and mappings."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from tidar_jax import InputError
from tidar_jax.config.decoding import ComparisonConfig
from tidar_jax.config.parsing import Parser, train_config, train_config_from_flags

START = "model: m\ndata: {files: [f]}\n"


def nested_aliases(pair):
    """Under 1 KB that stands for a billion values. `pair` holds the alias before it twice."""
    lines = [f"a{n}: &a{n} {pair.format(f'*a{n - 1}')}" for n in range(1, 30)]
    return "\n  ".join(["template_args:", "a0: &a0 {x: 1}", *lines])


ODD = {
    "mappings": (nested_aliases("{{l: {0}, r: {0}}}"), "over 20,000 values"),
    "merges": (nested_aliases("{{<<: [{0}, {0}]}}"), "over 20,000 values"),
    "lists": (nested_aliases("[{0}, {0}]"), "over 20,000 values"),
    "long text": (f"template_args: {{a: &a {'x' * 9000}, b: [{'*a, ' * 900}]}}", "over 2 MB with its aliases"),
    "itself": ("template_args: &a {x: [*a]}", r"the alias \*a inside"),
    "depth": (f"template_args: {{a: {'[' * 40}{']' * 40}}}", "over 32 levels"),
    "digits": (f"steps: {'9' * 5000}", "5000 digits"),
    "layers": ("recipe: full\narchitecture: {layers: 1000000000}", "layers must be between 1 and 512"),
    "heads": ("recipe: full\narchitecture: {kv_heads: 0}", "kv_heads must be between 1"),
    "head_vocab": ("drafter: {head_vocab: 1000}", "head_vocab must be a multiple of 16"),
    "rank": ("drafter: {lora_rank: 1000000000}", "lora_rank must be between"),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_yaml_is_refused_in_a_file_and_on_the_command_line(tmp_path, name):
    text, message = ODD[name]
    (tmp_path / "c.yaml").write_text(START + text)
    for config in (str(tmp_path / "c.yaml"), START + text):
        with pytest.raises(InputError, match=message) as refusal:
            train_config_from_flags(["--config", config])
        assert len(str(refusal.value)) < 2000


@pytest.mark.parametrize("name", ["mappings", "lists", "itself", "depth"])
def test_and_as_a_mapping(name):
    with pytest.raises(InputError, match=r"the config (holds|is nested) over"):
        train_config(yaml.safe_load(START + ODD[name][0]))


@pytest.mark.parametrize("flag", ["--config", "--data", "--architecture"])
def test_a_file_of_data_is_not_read_as_settings(tmp_path, flag):
    with (tmp_path / "rows").open("wb") as file:
        file.truncate(2**22)
    with pytest.raises(InputError, match="rows is over 2 MB"):
        train_config_from_flags([f"{flag}={tmp_path / 'rows'}"])


def test_plain_aliases_work(tmp_path):
    (tmp_path / "c.yaml").write_text("model: m\ndata: {mixture: [&a {files: [f]}, {<<: *a, weight: 2}]}")
    assert [(part.files, part.weight) for part in train_config(tmp_path / "c.yaml").data.mixture] == [
        (("f",), 1),
        (("f",), 2),
    ]


def test_a_pipe_is_checked_like_a_file():
    def from_pipe(text):
        reading, writing = os.pipe()
        with os.fdopen(reading):
            with os.fdopen(writing, "w") as pipe:
                pipe.write(text)
            return train_config(f"/dev/fd/{reading}")

    assert from_pipe(START + "steps: 7").steps == 7
    with pytest.raises(InputError, match="line 3: model is given twice"):
        from_pipe(START + "model: n")


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ("--data.files a.jsonl", ("a.jsonl",)),
        ("--data.files=2024", ("2024",)),
        ("--data.files a,b: [cd].jsonl", ("a,b:", "[cd].jsonl")),
        ("--data.files [a,b]", ("a", "b")),
    ],
)
def test_a_lists_flag_takes_plain_words(flags, files):
    config = train_config_from_flags([*flags.split(), "--drafter.lora_targets", "qkv", "--model", "m"])
    assert (config.data.files, config.drafter.lora_targets) == (files, ("qkv",))


def test_so_do_other_commands_lists():
    parser = Parser()
    parser.add_class_arguments(ComparisonConfig)
    flags = parser.parse_args("--methods tidar --block_sizes 2 4 --betas=0.5 --temperatures=[]".split())  # noqa: SIM905
    assert (flags.methods, flags.block_sizes, flags.betas, flags.temperatures) == (("tidar",), (2, 4), (0.5,), ())


def test_one_word_is_a_list_in_a_file_and_in_a_mapping(tmp_path):
    (tmp_path / "c.yaml").write_text("model: m\ndata: {mixture: [{files: ab}]}\ntemplate_args: {files: cd}")
    for source in (tmp_path / "c.yaml", yaml.safe_load((tmp_path / "c.yaml").read_text())):
        config = train_config(source)
        assert (config.data.mixture[0].files, config.template_args) == (("ab",), {"files": "cd"})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("name", ["mappings", "merges", "itself", "a model's layers"])
def test_a_refusal_takes_under_5_seconds_and_1_gb(tmp_path, name):
    if name in ODD:
        (tmp_path / "c.yaml").write_text(START + ODD[name][0])
        arguments = ["train", "--config", tmp_path / "c.yaml"]
    else:
        (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000000000}')
        arguments = ["decode", "--model", tmp_path, "--prompt", "a"]
    cap = "import resource; resource.setrlimit(resource.RLIMIT_CPU, (5, 5))"
    code = f"{cap}; from tidar_jax.cli.main import main; main(); print(open('/proc/self/status').read())"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert done.stderr.splitlines()[-1].startswith("error: ")
    assert int(re.search(r"VmHWM:\s*(\d+) kB", done.stdout)[1]) < 10**6
