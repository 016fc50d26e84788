# For `weightsync plan`. 256 trainer ranks feed 4 replicas of 32, each rank with 12 of the 384 experts.
model: models/kimi-k2.json
trainer: {fsdp: 16, pp: 2, ep: 8, dtype: bfloat16}
rollout: {replicas: 4, ep: 32, dtype: bfloat16}
link_gbps: 400
