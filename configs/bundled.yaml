# The bundled drafter's first stage; bundled_long.yaml is the second. docs/drafter.md says where the prompts are from.
output_dir: runs/bundled
model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter: {block_size: 8}
data:
  files: [prompts/math_train.jsonl, prompts/code_train.jsonl, prompts/chat_train.jsonl]
  rows_per_file: 380
  sequence_length: 256
  sampled_share: 0.1
  responses: runs/responses.jsonl
optimizer: {learning_rate: 1.5e-3, weight_decay: 0.1}
evaluation: {held_out: 12, every: 500, prompts: 9, new_tokens: 128}
steps: 1700
log_every: 50
save_every: 250
