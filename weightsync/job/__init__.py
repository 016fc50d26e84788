"""The reference job: asynchronous GRPO on Ray, with weightsync between the trainers and the rollouts."""
