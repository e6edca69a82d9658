"""Train a drafter with a loss of your own: the total variation distance from the model's own distribution.

    python examples/custom_loss.py

One minus that distance is the most often that any sampler can accept a draft, so this trains for acceptance directly.
It takes about a minute on two cores, which is enough to see the loss fall and drafts begin to hold.
"""

import jax
import jax.numpy as jnp
import optax

import tidar_jax


class TotalVariation(tidar_jax.AdapterLoss):
    """`AdapterLoss` places the masks and freezes the base model. Only what is minimised is new."""

    def __call__(self, model, weights, examples):
        clean, masked = self.hidden_states(model, weights, examples)
        teacher = jax.nn.softmax(model.logits(weights, examples.teacher_rows(clean)))
        log_drafts = jax.nn.log_softmax(model.logits(weights, masked))
        distance = jnp.abs(jnp.exp(log_drafts) - teacher).sum(-1) / 2
        cross_entropy = -(teacher * log_drafts).sum(-1)  # far from the teacher, the distance alone has no gradient
        loss, distance = ((examples.mask_weight * x).sum() for x in (distance + cross_entropy / 4, distance))
        return examples.mean((loss, {"distance": distance}))


def question(n: int) -> str:
    return f"A crate holds {n} peaches. How many peaches are in {n % 7 + 2} crates?"


def main() -> None:
    base = tidar_jax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompts = [question(n) for n in range(10, 26)]
    answers = base.generate(prompts, max_new_tokens=48, method="ar")
    records = [{"prompt": prompt, "completion": answer.text} for prompt, answer in zip(prompts, answers, strict=True)]

    model = base.with_drafter(block_size=4, head_width=0)
    recipe = tidar_jax.Recipe(model.trainable(), TotalVariation(), optax.adam(1e-3))
    trainer = tidar_jax.Trainer(recipe, model.weights(), tidar_jax.batches(records, model.tokenizer, 112))
    log = []
    for _ in range(3):
        log.append(trainer.train(steps=10))
        print("step {step}  loss {loss:.2f}  distance {distance:.2f}".format(**log[-1]), flush=True)

    unseen = question(31)
    drafted = model.with_weights(trainer.weights).generate(unseen, max_new_tokens=48, rows=8)
    print(f"\n{drafted.text}\n\n{drafted.summary()}")
    assert log[-1]["distance"] < log[0]["distance"] and drafted.forwards < len(drafted.token_ids)
    assert drafted.token_ids == base.generate(unseen, max_new_tokens=48, method="ar").token_ids


if __name__ == "__main__":
    main()
