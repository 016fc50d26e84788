# For `weightsync plan`. 64 trainer ranks, with FSDP over TP, feed 8 replicas of 4.
model: models/llama-3.1-70b.json
trainer: {fsdp: 8, tp: 8, dtype: float32}
rollout: {replicas: 8, tp: 4, dtype: bfloat16}
link_gbps: 400
