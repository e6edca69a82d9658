# The bundled drafter for SmolLM2-1.7B. docs/drafter.md says where the prompts are from.
output_dir: runs/bundled_1.7b
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
head_from: HuggingFaceTB/SmolLM2-135M-Instruct
drafter: {block_size: 8, lora_rank: 8}
data:
  files: [prompts/math_train.jsonl, prompts/code_train.jsonl, prompts/chat_train.jsonl]
  rows_per_file: 150
  sequence_length: 384
  sampled_share: 0.1
  follow_up_share: 0.1
  response_batch_size: 24
  responses: runs/responses.jsonl
objective: {mask_rows: 256}
optimizer: {learning_rate: 1.5e-3, warmup_share: 0.03, weight_decay: 0.1}
evaluation: {held_out: 0}
steps: 360
log_every: 10
save_every: 30
