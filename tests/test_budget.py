"""How `adaptive` chooses its rows."""

import tiny

from tidar_jax.decoding import row_cost
from tidar_jax.decoding.row_cost import _measure, best_budget
from tidar_jax.model.transformer import Transformer

SMOLLM2 = Transformer(tiny.SMOLLM2_SHAPE)
CPU, GPU = [15, 22, 23, 27, 37, 60], [5] * 8 + [6, 11, 21]


def test_the_budget_follows_the_device_the_batch_and_the_context():
    def rows(costs, batch=1, context=256):
        return best_budget(SMOLLM2, costs, batch, context)[0]

    assert rows(CPU) in (8, 16)
    assert rows(GPU) == 64
    assert rows(CPU, batch=32) == 1 < rows(GPU, batch=32) < 64
    assert rows(CPU, context=16384) < rows(CPU)


def test_costs_are_measured_once(model, monkeypatch, tmp_path):
    monkeypatch.setattr(row_cost, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(row_cost, "_measure", _measure)
    costs = row_cost.matmul_costs(model.transformer, model.params)
    assert len(costs) > 1 and min(costs) > 0
    assert row_cost.matmul_costs(model.transformer, model.params) == costs


def test_drafting_rests_while_it_loses_and_goes_on_while_it_wins(model, monkeypatch):
    monkeypatch.setattr(row_cost, "best_budget", lambda *_: (8, 2.0))
    losing = tiny.reciting(model, list(range(3, 60))).generate([3], max_new_tokens=250, plain_drafts=True)
    assert set(losing.rows_per_pass) == set(losing.rows_per_pass[50:]) == {1, 8}
    assert sum(2 if rows == 8 else 1 for rows in losing.rows_per_pass) < 1.1 * 250
    winning = tiny.masks_like(tiny.reciting(model, [7]), 7).generate([7], max_new_tokens=250, plain_drafts=True)
    assert set(winning.rows_per_pass) == {8}
