"""How `adaptive` chooses its rows, and when it drafts."""

import json
import math

import pytest
import tiny

from tidar_jax.decoding import adaptive, engine
from tidar_jax.decoding.adaptive import _time_passes

AVX512 = {1: 6, 2: 6.8, 4: 7, 8: 7.6, 16: 12, 32: 22}
AVX2 = {1: 7, 2: 8, 4: 9, 8: 14, 16: 26}
GPU = {1: 5, 32: 5.7, 64: 5.8, 128: 8}
FULL_BATCH = {1: 20, 2: 42}
LOSING = {"max_new_tokens": 250, "plain_drafts": True}


def losing(model):
    return tiny.reciting(model, list(range(3, 60)))


def winning(model):
    return tiny.masks_like(tiny.reciting(model, [7]), 7)


@pytest.mark.parametrize(
    ("device", "first", "least", "timed", "chosen"),
    [
        (AVX512, 8, 2, [8], [1, 8]),
        (AVX512, 2, 2, [2, 4, 8], [1, 8]),
        (AVX2, 8, 2, [8, 4, 8], [1, 4]),
        (AVX2, 8, 6, [8], [1, 8]),
        ({1: 1, 2: 1.3, 3: 1.9, 6: 2.7}, 6, 2, [6, 3, 2, 6], [1, 2]),  # int8 with AVX2
        (GPU, 64, 2, [64, 128], [1, 64]),
        (FULL_BATCH, 2, 2, [2], [1]),
    ],
)
def test_the_search_times_few_budgets_and_keeps_the_most_promising(device, first, least, timed, chosen):
    asked = []
    found = adaptive.search(
        lambda rows: asked.append(rows) or {1: device[1], rows: device[rows]}, first, range(least, 129), 0.5
    )
    assert (asked, found) == (timed, {rows: device[rows] for rows in chosen})


def test_one_busy_moment_does_not_choose_too_few_rows():
    timings = {6: [{1: 9, 6: 18}, {1: 10, 6: 14}], 3: [{1: 9, 3: 12}]}
    assert adaptive.search(lambda rows: timings[rows].pop(0), 6, range(2, 129), 0.5) == {1: 9, 6: 14}


def test_the_real_step_is_timed_once(model, priced, monkeypatch):
    folder, calls = priced(None), []
    monkeypatch.setattr(adaptive, "search", lambda time, *_: calls.append(1) or time(4))
    monkeypatch.setattr(adaptive, "_time_passes", _time_passes)
    first = model.generate([5], max_new_tokens=60)
    (saved,) = (dict(json.loads(path.read_text())) for path in folder.rglob("*.json"))
    assert list(saved) == [1, 4] and min(saved.values()) > 0
    adaptive._known.clear()
    assert model.generate([5], max_new_tokens=60).rows_per_pass == first.rows_per_pass
    assert calls == [1]


def test_drafting_rests_while_it_loses_and_goes_on_while_it_wins(model, priced):
    priced(seconds := {1: 1, 4: 2})
    rows = losing(model).generate([3], **LOSING).rows_per_pass
    assert set(rows[50:]) == {1, 4}
    assert sum(map(seconds.get, rows)) < 1.05 * 250
    assert set(winning(model).generate([7], **LOSING).rows_per_pass) == {4}


def test_a_brief_job_loads_its_resting_program_late_and_gives_the_same_tokens(model, priced):
    priced({1: 1, 4: 2})
    *_, last = losing(model).updates([[3]], one_off=True, **LOSING)
    assert 1 in last.result.rows_per_pass
    assert last.result.token_ids == losing(model).generate([3], **LOSING).token_ids


@pytest.fixture
def real_seconds(monkeypatch):
    """`real_seconds({rows: seconds})` makes the decode loop's clock run at that pace."""
    advance, now, pace = engine.advance, [0.0], {}

    def timed_advance(params, state, passes, rows, budgets):
        state, done, wanted = advance(params, state, passes, rows, budgets)
        now[0] += int(done) * pace[rows]
        return state, done, wanted

    monkeypatch.setattr(engine, "advance", timed_advance)
    monkeypatch.setattr(engine, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    return pace.update


@pytest.mark.parametrize("on_kernels", [True, False])
def test_a_wrong_price_is_corrected_only_where_rows_cannot_change_the_tokens(model, priced, real_seconds, on_kernels):
    priced({1: 1, 4: 1})
    real_seconds({1: 1, 4: 3})
    reciting = losing(model).on_cpu_kernels() if on_kernels else losing(model)
    *_, last = reciting.updates([[3]], **LOSING)
    assert math.isclose(last.result.rows_per_pass[50:].count(1) / 200, on_kernels, abs_tol=0.05)


def test_times_from_a_busy_machine_do_not_turn_drafting_off_for_good(model, priced, real_seconds, monkeypatch, caplog):
    priced({1: 3})
    real_seconds({1: 1, 4: 1.3})
    reciting = winning(model).on_cpu_kernels()
    assert set(reciting.generate([7], **LOSING).rows_per_pass) == {1}
    assert "decoding is plain" in caplog.text
    monkeypatch.setattr(adaptive, "search", lambda *_: {1: 1, 4: 1.3})
    assert set(reciting.generate([7], **LOSING).rows_per_pass) == {4}
