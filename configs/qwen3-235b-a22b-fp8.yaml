# For `weightsync plan`. The rollouts hold block FP8. At tp 8 an expert's 1,536 rows would split a block of 128.
model: models/qwen3-235b-a22b.json
trainer: {fsdp: 8, pp: 2, ep: 8, dtype: float32}
rollout: {replicas: 4, tp: 4, ep: 2, dtype: bfloat16, quant: fp8}
link_gbps: 400
