"""Decode with a drafter of your own: prompt lookup, which guesses that the text will repeat itself.

    python examples/custom_drafter.py

A drafter runs inside the jitted step, and all that it proposes is verified. So it changes the speed, never the tokens.
"""

from dataclasses import dataclass

import jax.numpy as jnp

import tidar_jax

PROMPT = """Add type annotations to this function, and change nothing else.

def average_length(words):
    total_length = 0
    for word in words:
        total_length += len(word)
    return total_length / len(words)
"""


@dataclass(frozen=True)  # hashable, since it is compiled into the step
class PromptLookup(tidar_jax.Drafter):
    """Finds the longest earlier match of the last few tokens, and proposes what came after it."""

    longest_match: int = 3

    def propose(self, context: tidar_jax.DraftContext) -> tidar_jax.Draft:
        tokens, anchor = context.tokens, context.length
        places = jnp.arange(len(tokens))
        matching, matched = places < anchor, jnp.zeros_like(places)
        for back in range(self.longest_match):
            matching &= (places >= back) & (tokens[places - back] == tokens[anchor - back])
            matched += matching
        start = jnp.argmax(matched * len(tokens) + places)  # of the longest matches, the latest
        depths = jnp.arange(context.nodes)
        return tidar_jax.Draft.chain(tokens[start + depths], probs=0.7**depths)


def main() -> None:
    model = tidar_jax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    plain = model.generate(PROMPT, max_new_tokens=96, method="ar")
    drafted = model.generate(PROMPT, max_new_tokens=96, drafter=PromptLookup(), rows=6)
    print(drafted.text, f"\n\nar:     {plain.summary()}\nlookup: {drafted.summary()}")
    assert drafted.token_ids == plain.token_ids


if __name__ == "__main__":
    main()
