# SmolLM2 learns to give a sum and stop. About three minutes on two cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: sums

trainer:
  fsdp: 2
  learning_rate: 1e-5
rollout:
  replicas: 2
  dtype: bfloat16  # The trainer's weights are float32, and are cast as they are sent.

steps: 14
prompts_per_step: 4
group_size: 8
max_staleness: 1
checkpoint_every: 10
output: runs/demo
