"""How many bits a changed value costs on the wire, in real AdamW steps from fp32 masters to a bf16 rollout."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.channels import Channel
from tests.chaos.learner import LEARNING_RATE, TEXT, Learner
from tests.vllm.download import SMOLLM2

TARGET_BITS = 20


def measure(name, num_steps, seed):
    """Yields each step's changed values, all values, and bytes sent. The rollout must hold the masters' bits."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT[:200_000], verbose=False).input_ids
    learner, masters = Learner(model, tokens, (2, 64), seed), dict(model.named_parameters())
    served = {name: torch.full(each.shape, torch.nan, dtype=torch.bfloat16) for name, each in masters.items()}
    with Channel(transport="tcp", timeout=600) as channel:
        sender, receiver = channel.sender(masters), channel.receiver(served)
        receiver.swap(sender.sync().version)
        for step in range(1, num_steps + 1):
            learner.step()
            expected = {name: each.detach().bfloat16().view(torch.int16) for name, each in masters.items()}
            changed = sum(int((served[name].view(torch.int16) != bits).sum()) for name, bits in expected.items())
            report = sender.sync(step)
            receiver.swap(report.version)
            assert all(torch.equal(served[name].view(torch.int16), bits) for name, bits in expected.items())
            yield changed, sum(each.numel() for each in served.values()), report.nbytes


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.bits", description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help=f"default: {SMOLLM2}")
    parser.add_argument("--steps", type=int, default=20, help="default: 20")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    torch.set_num_threads(1)  # Several spin for each other on a busy host.
    print(f"{arguments.model}, AdamW at {LEARNING_RATE:g}\nstep  changed       bytes  of dense  bits per change")
    all_changed = all_bytes = 0
    for step, (changed, count, nbytes) in enumerate(measure(arguments.model, arguments.steps, arguments.seed), 1):
        all_changed, all_bytes = all_changed + changed, all_bytes + nbytes
        shares = f"{changed / count:8.2%} {nbytes:11,} {nbytes / (2 * count):9.2%}"
        print(f"{step:4} {shares} {8 * nbytes / changed:16.2f}", flush=True)
    bits = 8 * all_bytes / all_changed
    print(f"{bits:.2f} bits per changed value; the target is at most {TARGET_BITS}")
    raise SystemExit(bits > TARGET_BITS)


if __name__ == "__main__":
    main()
