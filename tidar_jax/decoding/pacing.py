"""Whether the next pass drafts. `adaptive` falls back to plain decoding while drafting costs more than it gains."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.decoding.state import State

# In plain passes. Where drafting never pays, the tries cost no more than the savings rate.
_SAVED_PER_PLAIN_PASS = 0.02
_CREDIT_TO_RESUME = 1.0
_MOST_CREDIT = 16.0


def wanted_rows(state: State) -> Int[Array, ""]:
    narrow, wide = state.decoder.budgets[0], state.decoder.budgets[-1]
    undrafted = (state.draft.anchor_only | ~state.running).all()
    if state.decoder.method == "unanchored":
        return jnp.where(undrafted, narrow, wide)
    return jnp.where(state.credit > jnp.where(undrafted, _CREDIT_TO_RESUME, 0), wide, narrow)


def credit_after(state: State, committed: Int[Array, " batch"], rows: int) -> Float[Array, ""]:
    """A drafting pass earns its tokens and pays its price. A plain pass saves a little towards another try."""
    tokens = jnp.where(state.running, committed, 0).sum() / jnp.maximum(state.running.sum(), 1)
    earned = _SAVED_PER_PLAIN_PASS if rows == 1 else tokens - state.price
    return jnp.minimum(state.credit + earned * state.running.any(), _MOST_CREDIT)
