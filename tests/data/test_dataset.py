"""From files to each step's batch."""

import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from rich.progress import Progress

from tidar_jax import InputError
from tidar_jax.api import Model
from tidar_jax.cli.main import main
from tidar_jax.config.parsing import train_config
from tidar_jax.config.training import DataConfig
from tidar_jax.data import batches, preparation, sources, store
from tidar_jax.data.dataset import open_corpus
from tidar_jax.data.documents import Document, Question
from tidar_jax.data.preparation import tokenise
from tidar_jax.data.responses import Responder, answered
from tidar_jax.data.sources import arithmetic_problems
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.resuming import data_fingerprint

TEXTS = [f"{index}" + "x" * (index % 9) for index in range(60)]


def write_rows(path, values, field="text"):
    path.write_text("".join(json.dumps({field: value}) + "\n" for value in values))
    return str(path)


@pytest.fixture
def configure(tmp_path, folder):
    def configure(held_out=0, **data):
        data = {"sequence_length": 16, "response_tokens": 6} | data
        settings = {"output_dir": str(tmp_path / "run"), "model": str(folder), "batch_size": 4}
        return train_config(
            settings | {"data": data, "evaluation": {"held_out": held_out}, "drafter": {"block_size": 4}}
        )

    return configure


def corpus_of(config, model, identity="base"):
    return open_corpus(config, model, identity, Progress(disable=True))


def first(corpus, steps=30, rows=slice(None)):
    return np.array(list(itertools.islice(corpus.batches(rows), steps)))


def texts_in(model, some_batches):
    """For each sequence, the texts of its documents."""
    return [
        [model.tokenizer.decode(tokens[documents == number].tolist()) for number in range(1, documents.max() + 1)]
        for batch in some_batches
        for tokens, documents in zip(batch[0], batch[2], strict=True)
    ]


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called again"))


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_documents_whole_and_apart(seed):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(2, 17, 40)
    documents = [Document(generator.integers(0, 3, n) * 100_000, generator.random(n) < 0.5) for n in sizes]
    found = []
    for tokens, positions, numbers, loss_mask in zip(*batches.batch_of(batches.pack(documents, 16)), strict=True):
        assert not (tokens | positions | loss_mask)[numbers == 0].any()
        for own in (numbers == number for number in range(1, numbers.max() + 1)):
            assert positions[own].tolist() == list(range(own.sum()))
            found.append((tokens[own].tolist(), loss_mask[own].tolist()))
    assert sorted(found) == sorted((tokens.tolist(), loss_mask.tolist()) for tokens, loss_mask in documents)


def test_each_epoch_has_every_document_once_but_never_one_held_out(base, configure, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_BYTES", 300)
    for name, texts in (("a", TEXTS[:3]), ("b", TEXTS[3:6]), ("c", TEXTS[6:] + [""] * 50)):
        write_rows(tmp_path / f"{name}.jsonl", texts)
    corpus = corpus_of(configure(held_out=7, files=[str(tmp_path / "*.jsonl"), str(tmp_path / "a.jsonl")]), base)
    held = list(itertools.chain(*texts_in(base, corpus.held_out_batches())))
    assert 7 <= len(held) < 12 and [base.tokenizer.decode(prompt) for prompt in corpus.held_out_prompts()] == held
    seen, count = list(itertools.chain(*texts_in(base, first(corpus)))), len(TEXTS) - len(held)
    epochs = [seen[start : start + count] for start in (0, count, 2 * count)]
    assert all(sorted(epoch + held) == sorted(TEXTS) for epoch in epochs) and epochs[0] != epochs[1]


def test_hosts_share_each_batch_and_any_number_of_them_resumes(base, configure, tmp_path, monkeypatch):
    config = configure(files=[write_rows(tmp_path / "rows", TEXTS)])
    corpus = corpus_of(config, base)
    whole, hosts = first(corpus), [corpus.batches(slice(0, 2)), corpus.batches(slice(2, 4))]
    for step in range(7):
        np.testing.assert_array_equal(np.concatenate([next(host) for host in hosts], axis=1), whole[step])
    assert hosts[0].get_state() == hosts[1].get_state()

    forbid(monkeypatch, sources, "_contents")
    forbid(monkeypatch, sources, "stream_rows")
    resumed = corpus_of(config, base).batches(slice(3, 4))
    resumed.set_state(json.loads(json.dumps(hosts[0].get_state())))
    np.testing.assert_array_equal([next(resumed) for _ in range(23)], whole[7:, :, 3:])
    resumed.set_state({"next_index": 10**12})  # which no replay could reach
    assert next(resumed).loss_mask.any()


def test_a_mixture_follows_its_weights(base, configure, tmp_path):
    few = {"files": [write_rows(tmp_path / "few", ["a" * 13] * 2, "body")], "weight": 3, "fields": {"text": "body"}}
    many = {"files": [write_rows(tmp_path / "many", ["b" * 13] * 50)]}
    corpus = corpus_of(configure(held_out=4, mixture=[few, many]), base)
    assert Counter(texts[0][0] for texts in texts_in(base, first(corpus, 100))) == {"a": 300, "b": 100}
    assert texts_in(base, corpus.held_out_batches()) == [["a" * 13], ["b" * 13]]


def test_a_smaller_draw_of_rows_is_part_of_a_larger(base, configure, tmp_path):
    files = [write_rows(tmp_path / "rows", TEXTS)]
    small, large = (
        set(itertools.chain(*texts_in(base, first(corpus_of(configure(files=files, rows_per_file=n), base)))))
        for n in (5, 20)
    )
    assert (len(small), len(large)) == (5, 20) and small < large != set(TEXTS[:20])


def test_prepared_data_follows_contents_and_not_names(base, configure, tmp_path, monkeypatch):
    config = configure(files=[write_rows(tmp_path / "rows", ["abc"])])
    before = data_fingerprint(config), texts_in(base, first(corpus_of(config, base), 1))[0]
    write_rows(tmp_path / "rows", ["abd"])
    assert data_fingerprint(config) != before[0]
    assert texts_in(base, first(corpus_of(config, base), 1))[0] == ["abd"] != before[1]

    forbid(monkeypatch, sources, "stream_rows")
    moved = configure(files=[write_rows(tmp_path / "moved", ["abc"])])
    assert (data_fingerprint(moved), texts_in(base, first(corpus_of(moved, base), 1))[0]) == before


def test_whatever_changes_the_tokens_is_prepared_anew(base, configure, tmp_path, monkeypatch):
    def home(tokenizer=base.tokenizer, template_args=(), **change):
        ((part,),) = tokenise(configure(files=files, **change), tokenizer, dict(template_args), Progress(disable=True))
        return part.folder

    files = [write_rows(tmp_path / "rows", "abc")]
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("another")
    changes = [{}, {"sequence_length": 17}, {"fields": {"prompt": "text"}}, {"rows_per_file": 2}]
    changes += [{"template_args": {"a": 1, "b": 2}}, {"template_args": {"b": 2, "a": 1}}]
    changes += [{"tokenizer": Tokenizer(tmp_path)}]
    homes = {home(**change) for change in changes}
    assert home() in homes
    monkeypatch.setattr(store, "FORMAT_VERSION", 1)  # whose records gave other ids and masks
    assert len({*homes, home()}) == 8


def test_a_glob_leaves_out_what_runs_have_written(base, configure, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ["abc"])
    config = configure(files=[f"{tmp_path}/**/*"], prepared=str(tmp_path), responses=f"{tmp_path}/kept.jsonl")
    before = data_fingerprint(config), first(corpus_of(config, base), 1)
    for name in ("run", "other"):
        (tmp_path / name / "tokenizer").mkdir(parents=True)
        for file in ("responses.jsonl", "metrics.jsonl", "tokenizer/config.json"):
            write_rows(tmp_path / name / file, ["xyz"])
    (tmp_path / "other" / "run.json").write_text('{"format_version": 1, "base": null, "drafter": null, "settings": {}}')
    write_rows(tmp_path / "kept.jsonl", ["xyz"])
    assert data_fingerprint(config) == before[0]
    np.testing.assert_array_equal(first(corpus_of(config, base), 1), before[1])
    (tmp_path / "other" / "run.json").unlink()  # so those are now the user's files
    assert data_fingerprint(config) != before[0]


def test_a_file_that_changes_while_it_is_read_is_refused(base, configure, tmp_path, monkeypatch):
    config, stream_rows = configure(files=[write_rows(tmp_path / "rows", TEXTS)]), sources.stream_rows
    monkeypatch.setattr(sources, "stream_rows", lambda path, span: write_rows(path, "ab") and stream_rows(path, span))
    with pytest.raises(InputError, match="rows changed while it was being read"):
        corpus_of(config, base)


def test_damaged_prepared_data_is_refused(base, configure, tmp_path):
    corpus_of(config := configure(files=[write_rows(tmp_path / "rows", TEXTS)]), base)
    next(tmp_path.rglob("sequences.bin")).write_bytes(b"")
    with pytest.raises(InputError, match="is damaged; delete"):
        corpus_of(config, base)


def test_workers_share_the_pieces(base, configure, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_BYTES", 100)
    files, read, stream_rows = [write_rows(tmp_path / "rows", TEXTS)], [], sources.stream_rows
    alone = first(corpus_of(configure(files=files, prepared=str(tmp_path / "alone")), base))
    monkeypatch.setattr(sources, "stream_rows", lambda path, span: read.append(span) or stream_rows(path, span))
    with ThreadPoolExecutor() as workers:
        for corpus in workers.map(corpus_of, [configure(files=files)] * 4, [base] * 4):
            np.testing.assert_array_equal(first(corpus), alone)
    assert len(read) == len(set(read)) > 8


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"messages": [{"role": "system", "content": "a"}]}, {"text": ""}], {}, "rows has no targets"),
        ([{"input_ids": [3, 4], "labels": [-100, -100]}], {}, "rows has no targets"),
        ([], {}, "rows has no rows"),
        ([{"text": "fine"}] * 40 + [{"text": 5}], {}, 'rows, line 41: "text" must be text'),
        ([], {"files": ["no/*.jsonl"]}, r"no file matches no/\*\.jsonl"),
        ([], {"files": ["."]}, "is a folder"),
        ([], {"files": ["gs://bucket/rows"]}, "local or mounted"),
        ([], {"fields": {"body": "text"}}, "the keys of data.fields are"),
        ([], {"mixture": [{"files": ["a"]}]}, "data.mixture takes the place of"),
        ([], {"files": [], "mixture": [{"files": ["a"], "weight": 0}]}, "must be above 0"),
    ],
)
def test_bad_data(base, configure, tmp_path, monkeypatch, rows, settings, message):
    monkeypatch.setattr(sources, "PIECE_BYTES", 200)
    (tmp_path / "rows").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = [write_rows(tmp_path / "good", ["fine"]), str(tmp_path / "rows")]
    with pytest.raises(InputError, match=message):
        corpus_of(configure(**{"files": files} | settings), base)


def test_random_weights_answer_nothing(base, configure, tmp_path):
    config = configure(files=[write_rows(tmp_path / "rows", "a", "prompt")])
    with pytest.raises(InputError, match="line 1: a model with random weights cannot answer"):
        corpus_of(dataclasses.replace(config, recipe="full", architecture=base.transformer.config), base)


def test_an_interrupted_preparation_keeps_its_responses(base, configure, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "QUESTIONS_IN_GROUP", 4)
    config = configure(files=[write_rows(tmp_path / "rows", "abcdefghij", "prompt")], response_batch_size=1)
    written, updates = [], Model.updates

    def interrupted(self, prompts, **options):
        for update in updates(self, prompts, **options):
            yield update
            if update.result and not written.append(update.result) and len(written) == 6:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Model, "updates", interrupted)
        with pytest.raises(KeyboardInterrupt):
            corpus_of(config, base)
        seen = set(itertools.chain(*texts_in(base, first(corpus_of(config, base)))))
    expected = base.generate(list("abcdefghij"), method="ar", max_new_tokens=6, batch_size=1)
    assert seen == {base.tokenizer.decode(result.prompt_token_ids + result.token_ids) for result in expected}
    assert len(written) == 10 and not list(tmp_path.rglob("unfinished-*"))
    corpus_of(config, base, "another model")
    assert len((tmp_path / "run" / "responses.jsonl").read_text().splitlines()) == 20


def test_responses_are_kept_for_the_same_model_only(base, tmp_path):
    path, prompts = tmp_path / "responses.jsonl", [[5], [6], [7]]
    config = DataConfig(response_tokens=6, response_batch_size=1)

    def respond(identity, prompts):
        reused = []
        return Responder(base, identity, path, config).respond(prompts, reused.append), reused[0]

    expected = [result.token_ids for result in base.generate(prompts, method="ar", max_new_tokens=6, batch_size=1)]
    assert respond("one", prompts[:2]) == (expected[:2], 0)
    path.write_text(path.read_text() + '\n{"key": "cut sh')
    assert respond("one", prompts) == (expected, 2)
    assert respond("one", prompts) == (expected, 3)
    assert respond("another", prompts) == (expected, 0)
    write_rows(path, ["years of work"])
    with pytest.raises(InputError, match="is not a file of responses"):
        respond("one", prompts)


def test_follow_ups_are_about_a_response_and_the_same_in_a_larger_run(base):
    def follow_ups(count):
        config = DataConfig(sequence_length=256, response_tokens=4, follow_up_share=0.5)
        questions = [Question(base.encode(f"q{n} {{}}"), f"q{n} {{}}") for n in range(count)]
        documents = answered(base, questions, config, lambda asked: [base.encode("1+1", raw=True)[1:]] * len(asked))
        return [base.tokenizer.decode(tokens[~loss_mask].tolist()) for tokens, loss_mask in documents[count:]]

    few, many = follow_ups(20), follow_ups(80)
    assert set(few) < set(many)
    assert 30 < len(many) < 50
    assert all(prompt.count("1+1") == 1 for prompt in many)
    assert {prompt.count("u:") for prompt in many} == {1, 2}


def test_further_turns_come_after_as_many_exchanges_as_fit(base):
    config, answer = (
        DataConfig(sequence_length=32, response_tokens=4, multi_turn_share=0.25),
        base.encode("ok", raw=True),
    )
    documents = answered(base, [Question(base.encode("q"), "q")] * 4, config, lambda asked: [answer[1:]] * len(asked))
    prompts = [base.tokenizer.decode(tokens[~loss_mask].tolist()) for tokens, loss_mask in documents]
    assert prompts == ["u:qa:"] * 3 + ["u:qa:ok" * 2 + "u:qa:"]


@pytest.mark.slow
def test_training_does_nothing_that_prepare_has_done(folder, tmp_path, monkeypatch, capsys):
    class Ready(Exception): ...

    def ready(*_):
        raise Ready

    data = {"files": [write_rows(tmp_path / "rows", "abc", "prompt")], "response_tokens": 6, "response_batch_size": 1}
    flags = [f"--model={folder}", f"--output_dir={tmp_path / 'run'}", "--data", json.dumps(data)]
    flags += ["--data.sequence_length=16"]
    assert main(["prepare", *flags]) == 0
    assert "rows: 3 rows, 3 sequences, 39 tokens, 18 targets" in capsys.readouterr().out
    forbid(monkeypatch, sources, "stream_rows")
    forbid(monkeypatch, Responder, "respond")
    monkeypatch.setattr("tidar_jax.training.run.Run", ready)
    with pytest.raises(Ready):
        main(["train", *flags])


# A worker that is killed as it is about to do its nth write of a response or a result.
_DOOMED = """
import itertools, os, signal, sys
from tidar_jax.cli.main import main
from tidar_jax.data import preparation, responses, sources

sources.PIECE_BYTES, preparation.QUESTIONS_IN_GROUP, writes = 200, 4, itertools.count(1)
def doomed(write):
    return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(writes) == int(sys.argv[1]) else write(*a, **k)
os.fsync, responses.ResponseFile.add = doomed(os.fsync), doomed(responses.ResponseFile.add)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_processes_that_run_at_once_and_are_killed_prepare_what_one_would(folder, tmp_path):
    data = {"files": [write_rows(tmp_path / "rows", TEXTS, "prompt")], "sequence_length": 32, "response_tokens": 6}
    flags = ["prepare", f"--model={folder}", f"--output_dir={tmp_path / 'run'}", "--data", json.dumps(data)]

    def prepare(*lifetimes):
        workers = [subprocess.Popen([sys.executable, "-c", _DOOMED, str(writes), *flags]) for writes in lifetimes]
        return [worker.wait() for worker in workers]

    def prepared():
        sequences = {path.parents[1].name: path.read_bytes() for path in tmp_path.rglob("sequences.bin")}
        return sequences, sorted((tmp_path / "run" / "responses.jsonl").read_text().splitlines())

    assert prepare(0) == [0]
    alone = prepared()
    shutil.rmtree(tmp_path / "run")
    assert prepare(7, 40) == [-9, -9]
    assert prepare(0, 0) == [0, 0]
    assert prepared() == alone and len(alone[1]) == len(TEXTS)


def test_the_word_problems_are_varied_and_filled_in():
    problems = arithmetic_problems(300, seed=0)
    assert len(set(problems)) > 295
    assert not any("{" in problem for problem in problems)
