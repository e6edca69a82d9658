# Goes on from bundled.yaml: a short run that includes conversations of about 1,000 tokens.
output_dir: runs/bundled_long
init_from: runs/bundled
data:
  files: [prompts/math_train.jsonl, prompts/code_train.jsonl, prompts/chat_train.jsonl]
  rows_per_file: 50
  sequence_length: 1024
  sampled_share: 0.15
  multi_turn_share: 0.15
  responses: runs/responses.jsonl
objective: {mask_rows: 384}
optimizer: {learning_rate: 2e-4, warmup_share: 0.1}
evaluation: {held_out: 0}
steps: 30
