# The paper's recipe on a tiny model from random weights: a smoke test that takes under a minute on two cores.
output_dir: runs/tiny
model: HuggingFaceTB/SmolLM2-135M-Instruct  # for its tokenizer alone
architecture: {width: 64, mlp_width: 192, layers: 2, heads: 4, kv_heads: 2, head_dim: 16, context: 1024}
recipe: full
drafter: {block_size: 4, drop_first: 0.5}
data: {arithmetic_problems: 400, sequence_length: 128}
optimizer: {learning_rate: 1e-2, warmup_share: 0.1}
evaluation: {held_out: 4, every: 30, prompts: 2, new_tokens: 16}
steps: 60
log_every: 1
save_every: 20
