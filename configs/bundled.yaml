# The start of the bundled drafter. docs/drafter.md has the rest, and says where the prompts are from.
output_dir: runs/bundled
model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter: {block_size: 8}
data:
  files: [prompts/math_train.jsonl, prompts/code_train.jsonl, prompts/chat_train.jsonl]
  rows_per_file: 1200
  sequence_length: 512
  sampled_share: 0.15
  multi_turn_share: 0.01
  follow_up_share: 0.2
  responses: runs/responses.jsonl
objective: {mask_rows: 384}
optimizer: {learning_rate: 2.5e-3, warmup_share: 0.03, weight_decay: 0.1}
evaluation: {held_out: 24, every: 1000, prompts: 12, new_tokens: 128}
steps: 540
log_every: 25
save_every: 100
