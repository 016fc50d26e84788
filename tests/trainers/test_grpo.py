import math

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from weightsync.trainers.grpo import MAX_RATIO, Sample, advantages, loss, reply_logprobs


def test_advantages_are_standard_scores():
    assert advantages([0.0, 0.5, 1.0]) == pytest.approx([-1.0, 0.0, 1.0], abs=1e-5)


def test_a_group_that_agrees_teaches_nothing():
    assert advantages([0.1] * 7) == pytest.approx([0.0] * 7, abs=1e-9)


def test_samples_from_old_weights_give_the_gradient_of_the_current_ones():
    logits = torch.tensor([0.3, -0.2, 0.1], requires_grad=True)
    advantage = [1.0, -2.0, 0.5]
    (on_policy,) = torch.autograd.grad(-logits.softmax(0) @ torch.tensor(advantage), logits)

    # Ten draws in exactly the proportions of an older policy.
    behaviour = [0.3, 0.5, 0.2]
    tokens = [token for token, chance in enumerate(behaviour) for _ in range(round(10 * chance))]
    samples = [Sample([0], [token], [math.log(behaviour[token])], advantage[token]) for token in tokens]
    (corrected,) = torch.autograd.grad(loss(logits.log_softmax(0)[tokens], samples) / len(tokens), logits)

    torch.testing.assert_close(corrected, on_policy)


def test_each_token_has_its_own_truncated_ratio():
    logprobs = torch.tensor([0.1, 0.1, 0.9]).log().requires_grad_()
    loss(logprobs, [Sample([0], [1, 2, 3], [math.log(0.1), math.log(0.4), -200.0], advantage=3.0)]).backward()
    torch.testing.assert_close(logprobs.grad, -3.0 * torch.tensor([1.0, 0.25, MAX_RATIO]))


def test_reply_logprobs_ignore_prompts_and_padding():
    config = LlamaConfig(vocab_size=9, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaForCausalLM(config).eval()
    samples = [Sample([1], [2, 3], [0.0] * 2, 0.0), Sample([4, 5, 6], [7, 0, 8], [0.0] * 3, 0.0)]

    one_by_one = [
        model(torch.tensor([sample.prompt + sample.reply[:index]])).logits[0, -1].log_softmax(0)[token]
        for sample in samples
        for index, token in enumerate(sample.reply)
    ]

    torch.testing.assert_close(reply_logprobs(model, samples, torch.device("cpu")), torch.stack(one_by_one))
