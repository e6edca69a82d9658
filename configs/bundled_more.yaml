# Goes on from bundled_long.yaml, with other prompts. Each further stage takes the next seed.
output_dir: runs/bundled_more
init_from: runs/bundled_long
seed: 1
data:
  files: [prompts/math_train.jsonl, prompts/code_train.jsonl, prompts/chat_train.jsonl]
  rows_per_file: 1200
  sequence_length: 512
  sampled_share: 0.2
  multi_turn_share: 0.02
  follow_up_share: 0.3
  responses: runs/responses.jsonl
objective: {mask_rows: 384}
optimizer: {learning_rate: 1e-3, warmup_share: 0.03, weight_decay: 0.1}
evaluation: {held_out: 0}
steps: 1000
log_every: 25
save_every: 100
