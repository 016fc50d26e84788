# For `weightsync plan`. One node of 8 trainer ranks feeds one node of 4 replicas of 2.
model: models/qwen3-8b.json
trainer: {fsdp: 8, dtype: float32}
rollout: {replicas: 4, tp: 2, dtype: bfloat16}
link_gbps: 400
