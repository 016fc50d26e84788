# A tiny random Llama learns to count, in seconds and with no download.
model:
  model_type: llama
  vocab_size: 8
  hidden_size: 32
  intermediate_size: 64
  num_hidden_layers: 2
  num_attention_heads: 2
task: count

trainer:
  fsdp: 2
  learning_rate: 1e-2
rollout:
  replicas: 2
  dtype: bfloat16

steps: 24
prompts_per_step: 4
group_size: 32
max_staleness: 1
checkpoint_every: 8
