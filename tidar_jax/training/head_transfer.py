"""Starting a draft head from one that was trained for another model with the same tokenizer.

Much of what a head learns is about the language, and a small model teaches that far more cheaply than a large one.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from tidar_jax.config.errors import require
from tidar_jax.config.model import DrafterConfig
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Params
from tidar_jax.ops.xla import unit_rms
from tidar_jax.storage.pretrained import Bundle

_TOKENS = 16384  # the commonest, on which the maps are fitted
_RIDGE = 0.01


def transferred_head(source: Bundle, target: Bundle, drafter: DrafterConfig) -> Params:
    """`source`'s head, with linear maps between the two models folded into the matrices that touch a model."""
    theirs, ours = (each and (each.head_width, each.head_vocab) for each in (source.drafter, drafter))
    require(theirs == ours and drafter.head_width, "head_from needs a drafter with this head_width and head_vocab")
    has_same_tokens = source.tokenizer.fingerprint == target.tokenizer.fingerprint
    require(has_same_tokens, "head_from needs a model with the same tokenizer and chat template")
    head = {name: np.asarray(weight, np.float32) for name, weight in source.params["drafter"]["head"].items()}
    count = min(_TOKENS, source.config.vocab_size, target.config.vocab_size)
    outputs = (Transformer(each.config).output_weights(each.params)[:count] for each in (source, target))
    old, new = (np.asarray(table, np.float32) for table in outputs)
    old_width, new_width = source.config.width, target.config.width

    embeddings = (np.asarray(unit_rms(jnp.asarray(table))) for table in (new, old))
    to_old = _least_squares(*embeddings)  # a token's new embedding to its old one
    head["tokens"] = np.hstack([part @ to_old.T for part in np.split(head["tokens"], 3, axis=1)])
    head["direction"] = to_old @ head["direction"] * (new_width / old_width) ** 0.5

    same_logits = _least_squares(old - old.mean(0), new - new.mean(0))  # a new hidden state to an old one
    for name in head.keys() & {"hidden", "verified"}:
        head[name] = np.hstack([head[name][:, :old_width] @ same_logits, head[name][:, old_width:]])
    return head


def _least_squares(
    x: Float[np.ndarray, "tokens inputs"], y: Float[np.ndarray, "tokens outputs"]
) -> Float[np.ndarray, "inputs outputs"]:
    gram = x.T @ x
    return np.linalg.solve(gram + _RIDGE * gram.diagonal().mean() * np.eye(len(gram), dtype=np.float32), x.T @ y)
