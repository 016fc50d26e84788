# For `weightsync plan`. 128 trainer ranks feed 4 replicas of 8. Each of the 4 KV heads goes to two ranks.
model: models/qwen3-235b-a22b.json
trainer: {fsdp: 8, pp: 2, ep: 8, dtype: float32}
rollout: {replicas: 4, tp: 8, dtype: bfloat16}
link_gbps: 400
