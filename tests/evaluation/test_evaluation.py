"""`tidar compare`, `tidar profile` and `tidar eval`."""

import dataclasses
import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tiny
from matplotlib.image import imread
from tiny import K

import tidar_jax
from tests.config.test_parsing import nested_aliases
from tidar_jax import InputError
from tidar_jax.cli.main import main
from tidar_jax.config.decoding import PRESETS, TaskSettings
from tidar_jax.evaluation.acceptance import acceptance_by_position, interval
from tidar_jax.evaluation.comparison import DRAFTERS
from tidar_jax.evaluation.latency import cheap_rows
from tidar_jax.text.tokenizer import Tokenizer

QUESTIONS = [{"q": f"{n} + {n}?", "choices": ["a", f"{2 * n}", "no idea"], "label": 1} for n in range(5)]
KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{q * 100}}"},
    "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["e"], "max_gen_toks": 20}},
    "run": {"output_type": "generate_until", "unsafe_code": True},
}


@pytest.fixture
def tidar(model, monkeypatch, capsys):
    monkeypatch.setattr(tidar_jax, "load", lambda *_, **__: model)
    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())


@pytest.mark.slow
def test_compare_reports_what_the_passes_did(tidar, model, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    off = [f"--{name}=[]" for name in ("row_budgets", "betas", "temperatures", "batch_sizes")]
    flags = ["compare", "--prompts", tmp_path / "p.jsonl", "--output_dir", tmp_path, "--max_new_tokens=30", *off]
    chosen = "--methods=[anchor_lw]", "--block_sizes=[4, 8]", "--drafts=[head+lookup]", "--repeats=2"
    status, out, err = tidar(*flags, *chosen)
    groups = json.loads((tmp_path / "report.json").read_text())["groups"]
    assert status == 0 and list(groups) == ["prompts", "drafts", "adversarial", "block_sizes"]
    assert len(groups["block_sizes"]) == 1 and "This will take about" in err
    assert [case["name"] for case in groups["prompts"] + groups["drafts"]] == [
        "ar",
        "anchor_lw+head+lookup",
        "head+lookup",
    ]

    results = model.generate(["one", "two"], method="anchor_lw", max_new_tokens=30, batch_size=1)
    committed = [count for result in results for count in result.tokens_per_pass]
    plain, drafted = groups["prompts"]
    assert (plain["tokens_per_forward"], plain["speed_up"], plain["no_progress_share"]) == (1, 1, 1)
    assert drafted["tokens_per_forward"] == sum(committed) / len(committed)
    assert drafted["passes_by_tokens"] == [committed.count(n) for n in range(max(committed) + 1)]
    assert (drafted["rows_per_pass"], drafted["same_as_ar"], len(drafted["tokens_per_second"])) == (K * K, 2, 2)
    assert drafted["by_prompt"]["forwards"] == [result.forwards for result in results]
    assert drafted["tokens_per_forward_interval"] == sorted(len(each.token_ids) / each.forwards for each in results)
    assert drafted["peak_bytes"] > plain["peak_bytes"] and plain["gap_seconds"]["p99"] > plain["gap_seconds"]["p50"]
    assert groups["adversarial"][1]["same_as_ar"] == groups["adversarial"][1]["prompts"]
    assert (tmp_path / "report.md").read_text() in out
    assert all(imread(tmp_path / name).std() > 0.05 for name in ("methods.png", "sweeps.png"))
    assert "holds earlier results" in tidar(*flags)[2]


def test_acceptance_is_counted_among_the_passes_that_got_so_far():
    answers = [SimpleNamespace(tokens_per_pass=counts) for counts in ([1, 3, 2, 9], [1, 1, 4, 1])]
    assert acceptance_by_position(answers) == [3 / 6, 2 / 3, 1 / 2]
    assert acceptance_by_position([SimpleNamespace(tokens_per_pass=[1])]) == []


def test_an_interval_covers_the_true_ratio_nineteen_times_in_twenty():
    random = np.random.default_rng(0)
    bounds = np.array([interval(random.normal(60, 10, 48), np.full(48, 30)) for _ in range(100)])
    assert 88 <= ((bounds[:, 0] < 2) & (bounds[:, 1] > 2)).sum() <= 99


@pytest.mark.slow
def test_each_source_of_drafts_can_be_left_out(model):
    cycle = list(range(10, 30))
    reciting = tiny.masks_like(tiny.reciting(model, cycle), 5)  # whose masks are always wrong

    def passes(drafts):
        return reciting.generate([*cycle, 10], drafter=DRAFTERS[drafts], rows=8, max_new_tokens=18).forwards

    assert passes("masks+head") == 18 > passes("head+lookup")


def test_profile_times_each_size_at_each_context(tidar, tmp_path):
    status, out, _ = tidar("profile", "--rows", 8, "--contexts", 0, 200, "--output_dir", tmp_path)
    times = json.loads((tmp_path / "profile.json").read_text())["milliseconds"]
    assert status == 0 and "Cheap" in out and (tmp_path / "profile.png").exists()
    assert {context: list(by_rows) for context, by_rows in times.items()} == {"0": ["1", "8"], "200": ["1", "8"]}
    assert "between 0 and 255" in tidar("profile", "--contexts", 256)[2]


def test_results_cut_short_by_a_full_disk_do_not_block_another_try(tidar, tmp_path, disk_room):
    flags = "profile", "--rows", 8, "--contexts", 0, "--output_dir", tmp_path
    disk_room(20)
    status = tidar(*flags)[0]
    disk_room()
    assert (status, tidar(*flags)[0]) == (1, 0)


def test_cheap_rows_end_at_the_first_dear_count():
    assert cheap_rows({1: 10, 2: 11, 4: 16, 8: 14}) == 2
    assert cheap_rows({1: 10, 2: 11}) == 2


def test_eval_names_its_extra(tidar, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "needs the extra eval" in tidar("eval", "--preset", "paper")[2]


@pytest.fixture
def tasks(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(QUESTIONS))
    data = {"data_files": {"test": str(tmp_path / "rows.json")}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    for name, settings in KINDS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, "doc_to_target": "q", **settings}))
    return {name: str(tmp_path / f"{name}.yaml") for name in KINDS}


@pytest.mark.parity
def test_eval_matches_lm_evals_own_backend(tidar, folder, tasks, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    files, manager = [tasks[name] for name in ("choose", "read", "write")], TaskManager(include_defaults=False)
    status, out, _ = tidar("eval", "--tasks", *files, "--output_dir", tmp_path)
    ours = json.loads((tmp_path / "results.json").read_text())
    settings = {"pretrained": str(folder), "dtype": "float32", "add_bos_token": True}
    theirs = lm_eval.simple_evaluate("hf", settings, files[:2], device="cpu", task_manager=manager)
    named = lm_eval.simple_evaluate("tidar", f"model={folder},dtype=float32", files[2:], task_manager=manager)

    def answers(report, task):
        return [answer for sample in report["samples"][task] for answer in sample["filtered_resps"]]

    assert status == 0 and "T/NFE" in out and list(ours["tokens_per_forward"]) == ["write"]
    assert answers(ours, "choose") == [[pytest.approx(a, abs=1e-3), b] for a, b in answers(theirs, "choose")]
    assert answers(ours, "read") == pytest.approx(answers(theirs, "read"), rel=1e-5)
    assert answers(ours, "write") == answers(named, "write") and any(answers(ours, "write"))


@pytest.mark.parity
def test_eval_decodes_by_a_rule_and_with_a_chat_template(tidar, model, tasks, tmp_path):
    flags = "--rule", "{order: left_to_right, tokens: 2}", "--apply_chat_template", "--output_dir", tmp_path
    status, _, err = tidar("eval", "--tasks", tasks["write"], "--limit", 2, *flags)
    assert status == 0, err
    report = json.loads((tmp_path / "results.json").read_text())
    assert 1 < report["tokens_per_forward"]["write"] <= 2
    assert report["samples"]["write"][1]["arguments"][0][0] == "<s>u:1 + 1?</s>a:"


@pytest.mark.parity
def test_eval_runs_no_generated_code_unless_told_to(tidar, tasks):
    status, _, err = tidar("eval", "--tasks", tasks["run"])
    assert status == 1 and "--confirm_run_unsafe_code" in err


@pytest.mark.parity
def test_the_preset_names_real_tasks_and_sets_their_shots_and_lengths(tasks):
    from lm_eval.tasks import TaskManager

    from tidar_jax.evaluation.harness import load_tasks

    assert set(PRESETS["paper"]) <= set(TaskManager().all_tasks)
    (task,) = load_tasks({tasks["write"]: PRESETS["paper"]["mbpp"]}, None, may_run_code=False)
    assert (task.config.num_fewshot, task.config.generation_kwargs["max_gen_toks"]) == (3, 512)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, pair, 0) for pair in arguments]


@pytest.fixture
def harness(model):
    from tidar_jax.evaluation.harness import TidarLM

    return lambda **changes: TidarLM(dataclasses.replace(model, **changes), method="ar")


@pytest.mark.parity
def test_a_task_fixed_at_no_shots_keeps_none(tasks):
    from tidar_jax.evaluation.harness import load_tasks

    for own, expected in [(0, 0), (1, 2)]:
        path = Path(tasks["write"])
        path.write_text(json.dumps(json.loads(path.read_text()) | {"num_fewshot": own}))
        assert load_tasks({str(path): TaskSettings(shots=2)}, None, False)[0].config.num_fewshot == expected


@pytest.mark.parity
def test_one_beam_is_plain_decoding_and_sampled_scores_repeat(harness):
    settings = {"until": [], "max_gen_toks": 12, "temperature": 1.0}
    plain, one_beam = (harness().generate_until(requests(("a", settings | more))) for more in ({}, {"num_beams": 1}))
    assert plain == one_beam != harness().generate_until(requests(("a", settings | {"temperature": 0.0})))
    with pytest.raises(InputError, match="sets num_beams"):
        harness().generate_until(requests(("a", {"num_beams": 4})))


@pytest.mark.parity
@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("begun", ["def f():\n", "so ", "a"])
def test_a_begun_answer_goes_on_as_in_transformers(harness, tmp_path, content, begun):
    import transformers

    tiny.write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE.replace("m.content", f"({content})") + "a")
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "content": begun}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert harness(tokenizer=Tokenizer(tmp_path)).apply_chat_template(messages, False) == expected


@pytest.mark.parity
def test_an_answer_with_no_token_of_its_own_gets_its_true_score(harness, model, tmp_path):
    merges = [("c", "a"), ("ca", "t"), ("cat", "s")]
    tiny.write_bpe(tmp_path, ["<s>"], tiny.byte_names("cats "), merges, pre_tokenizer=tiny.BYTE_LEVEL)
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    scorer = harness(tokenizer=Tokenizer(tmp_path))

    def true_score(text, scored):
        ids = [0] * (text == "cats") + scorer.tok_encode(text)
        chances = jax.nn.log_softmax(tiny.causal_logits(model, ids))
        return sum(float(chances[place - 1, ids[place]]) for place in range(len(ids) - scored, len(ids)))

    pairs = ("a cat", "s"), ("cat", "s"), ("", "cats"), ("a ", "cats")
    expected = [true_score("a cats", 1), true_score("cats", 1), true_score("cats", 1), true_score("a cats", 2)]
    assert [score for score, _ in scorer.loglikelihood(requests(*pairs))] == pytest.approx(expected, abs=1e-3)
    assert scorer.loglikelihood(requests((" ", "cats"))) == scorer.loglikelihood(requests(("", " cats")))
    for pair in (("cat", ""), ("", "")):
        with pytest.raises(InputError, match="an empty answer"):
            scorer.loglikelihood(requests(pair))


@pytest.mark.parity
def test_a_stop_that_spells_a_special_token_ends_the_answer(harness, model):
    a, b = model.tokenizer.encode("ab")
    reciting = harness(params=tiny.reciting(model, [a, b, tiny.BOS]).params)
    asked = [("a", {"until": until, "max_gen_toks": 6}) for until in (["<s>"], [])]
    assert reciting.generate_until(requests(*asked)) == ["b", "baba"]


@pytest.mark.parity
def test_a_tasks_aliases_are_counted_before_lm_eval_reads_it(tidar, tasks, tmp_path):
    (tmp_path / "shared").write_text(nested_aliases("{{<<: [{0}, {0}]}}"))
    (tmp_path / "odd.yaml").write_text("task: odd\ninclude: shared")
    for flags in (["--tasks", tmp_path / "odd.yaml"], ["--tasks", "write", "--include_path", tmp_path]):
        assert "shared holds over 20,000 values" in tidar("eval", *flags)[2]


@pytest.mark.parity
def test_eval_replaces_nothing_and_a_refusal_leaves_nothing(tidar, tasks, tmp_path):
    assert "has no task" in tidar("eval", "--tasks", tasks["write"], "gone", "--output_dir", tmp_path / "new")[2]
    assert not (tmp_path / "new").exists()
    (tmp_path / "results.json").write_text("mine")
    assert "holds earlier results" in tidar("eval", "--tasks", tasks["write"], "--output_dir", tmp_path)[2]
    assert (tmp_path / "results.json").read_text() == "mine"
