# The paper's recipe on a real model, at the budget of two CPU cores. docs/claims.md has the results.
output_dir: runs/smollm2_full
model: HuggingFaceTB/SmolLM2-135M-Instruct
recipe: full
drafter: {block_size: 4, drop_first: 0.5}  # so that one checkpoint serves anchor_bss and anchor_lw
data:
  files: [prompts/math_train.jsonl, prompts/code_train.jsonl, prompts/chat_train.jsonl]
  rows_per_file: 500
  sequence_length: 512
  sampled_share: 0.15
  responses: runs/responses.jsonl
optimizer: {learning_rate: 1e-4, final_share: 0.1, warmup_share: 0.02}
evaluation: {held_out: 12, every: 125, prompts: 0}
steps: 1000
log_every: 25
save_every: 125
keep_every: 125
