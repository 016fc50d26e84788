# For `weightsync plan`. 256 trainer ranks feed 4 replicas of 32, each rank with 8 of the 256 experts.
model: models/deepseek-v3.json
trainer: {fsdp: 8, pp: 4, ep: 8, dtype: bfloat16}
rollout: {replicas: 4, ep: 32, dtype: bfloat16}
link_gbps: 400
