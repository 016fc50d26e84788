import copy
import itertools

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import weightsync as ws
from weightsync.rollout.decode import decode

PROMPT = [3, 1, 4]


def llama():
    config = LlamaConfig(vocab_size=9, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config.initializer_range = 0.3  # Far from uniform, so that a wrong position or version shows.
    return LlamaForCausalLM(config).eval()


@torch.no_grad()
def logprobs_without_cache(model, replies):
    tokens = torch.cat([torch.tensor([PROMPT] * len(replies)), replies], 1)
    return model(tokens).logits[:, len(PROMPT) - 1 : -1].log_softmax(-1).gather(-1, replies[..., None])[..., 0]


def test_records_the_logprob_of_each_token():
    torch.manual_seed(0)
    model = llama()

    replies = decode(model, PROMPT, num_replies=6, num_tokens=5, swap=lambda: 7)

    assert replies.versions.tolist() == [[7] * 5] * 6
    assert len(replies.tokens.unique(dim=0)) > 1
    torch.testing.assert_close(replies.logprobs, logprobs_without_cache(model, replies.tokens))


def test_a_version_that_arrives_in_mid_reply_draws_the_remaining_tokens():
    old, served = llama(), llama()
    trained = copy.deepcopy(old)
    store, calls = dist.HashStore(), itertools.count()
    with ws.Receiver(served, store=store) as receiver, ws.Sender(trained, store=store) as sender:
        sender.sync()

        def swap():
            if next(calls) == 2:
                # Only the head changes, so the cached keys stay right and each version has an exact reference.
                trained.lm_head.weight.detach().neg_()
                sender.sync()
            return receiver.swap()

        replies = decode(served, PROMPT, num_replies=4, num_tokens=5, swap=swap)

    assert replies.versions.tolist() == [[1, 1, 2, 2, 2]] * 4
    torch.testing.assert_close(replies.logprobs[:, :2], logprobs_without_cache(old, replies.tokens)[:, :2])
    torch.testing.assert_close(replies.logprobs[:, 2:], logprobs_without_cache(trained, replies.tokens)[:, 2:])
