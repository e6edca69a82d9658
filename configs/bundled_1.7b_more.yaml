# Goes on from the drafter that bundled_1.7b.yaml made, with other prompts. Each further stage takes the next seed.
output_dir: runs/bundled_1.7b_more
init_from: runs/bundled_1.7b
seed: 1
data:
  files: [prompts/math_train.jsonl, prompts/code_train.jsonl, prompts/chat_train.jsonl]
  rows_per_file: 200
  sequence_length: 384
  sampled_share: 0.1
  follow_up_share: 0.1
  response_batch_size: 24
  responses: runs/responses.jsonl
objective: {mask_rows: 256}
optimizer: {learning_rate: 1.2e-3, warmup_share: 0.05, weight_decay: 0.1}
evaluation: {held_out: 0}
steps: 220
log_every: 10
save_every: 50
