"""Plain processes that share one GPU, and CUDA graphs."""

import os
import signal
from contextlib import ExitStack
from functools import partial

import pytest
import torch

import weightsync as ws
from tests.channels import PATIENCE_S, assert_serves, blank, deliver, eventually, trained
from tests.channels import channel as channel
from tests.gpu.rigs import RIGS, Real
from tests.gpu.test_sync import get, put
from weightsync.channel.store import serve
from weightsync.engine import Descriptor, DeviceMemory, Engine

NBYTES = 3 << 20

_kept = {}  # By a worker, between its calls.


def open_writer(rig, descriptor):
    _kept["stack"] = stack = ExitStack()
    _kept["gpu"] = stack.enter_context(RIGS[rig]().installed())
    _kept["link"] = stack.enter_context(Engine("shm")).connect(Descriptor.from_json(descriptor))


def write(value):
    """Returns whether the region is mapped."""
    source = _kept["gpu"].put(torch.full((NBYTES - 1,), value, dtype=torch.uint8))
    _kept["link"].write(source, 1, imm=value).result(PATIENCE_S)
    return all(feed.mapping for feed in _kept["link"]._feeds.values())


def is_unmapped():
    return eventually(lambda: not any(feed.mapping for feed in _kept["link"]._feeds.values()))


def close():
    _kept.pop("stack").close()
    _kept.clear()


def test_another_process_stores_straight_into_device_memory_which_can_be_given_up_while_it_is_frozen(gpu, workers):
    writer, rig = workers[0], "cuda" if isinstance(gpu, Real) else "emulated"
    with Engine("shm") as engine:
        memory = DeviceMemory(NBYTES, gpu.device)
        region = engine.register(memory)
        writer.submit(open_writer, rig, region.descriptor.to_json()).result()
        for value in (1, 2):
            written = writer.submit(write, value)
            engine.counter.wait(value, timeout=PATIENCE_S)
            landed = gpu.peek(memory.tensor)
            assert landed[0] == 0
            assert (landed[1:] == value).all()
            assert written.result()

        os.kill(writer.pid, signal.SIGSTOP)
        try:
            region.close()
            memory = DeviceMemory(NBYTES, gpu.device)
            late = writer.submit(write, 3)
        finally:
            os.kill(writer.pid, signal.SIGCONT)
        late.exception()
        assert writer.submit(is_unmapped).result()
        writer.submit(close).result()
        assert not gpu.get(memory.tensor).any()
        assert engine.counter.arrived(3) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["copy", "inplace"])
def test_a_graph_that_was_captured_before_the_first_swap_sees_the_new_weights(channel, mode):
    gpu = Real()
    served, graph = put(gpu, blank()), torch.cuda.CUDAGraph()
    served["proj"].mul(2)  # Loads the kernel, which a capture cannot.
    with torch.cuda.graph(graph):
        doubled = served["proj"].mul(2)
    source = put(gpu, trained(1))
    sender, receiver = channel.sender(source), channel.receiver(served, mode=mode)
    for seed in (1, 2):
        source.update(put(gpu, trained(seed)))
        deliver(sender, receiver)
        graph.replay()
        assert torch.equal(doubled.cpu(), 2 * trained(seed)["proj"])


@pytest.mark.gpu
def test_a_version_lands_while_the_caller_captures_a_graph(channel):
    gpu = Real()
    served, graph = put(gpu, blank()), torch.cuda.CUDAGraph()
    sender, receiver = channel.sender(trained(1)), channel.receiver(served)
    served["proj"].mul(2)
    with torch.cuda.graph(graph):
        doubled = served["proj"].mul(2)
        sender.sync()
    receiver.swap(1)
    graph.replay()
    assert torch.equal(doubled.cpu(), 2 * trained(1)["proj"])


@pytest.mark.gpu
def test_streams_other_than_the_default_are_followed_and_no_other_is_waited_for(channel):
    gpu = Real()
    source, served, values = put(gpu, trained(0)), put(gpu, blank()), put(gpu, trained(1))
    sender, receiver = channel.sender(source), channel.receiver(served)
    receiver.swap(sender.sync().version)
    with gpu.held(), torch.cuda.stream(gpu.side):
        for name, tensor in source.items():
            gpu.assign(tensor, values[name])
        receiver.swap(sender.sync().version)
        assert_serves(get(gpu, served), 1)


# ---- The RL job's actors, without Ray ----


def tiny_model():
    from transformers import LlamaConfig

    return LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)


def start_trainer(device, store, address):
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    from weightsync.trainers import actor

    _kept["stack"] = stack = ExitStack()
    stack.enter_context(pytest.MonkeyPatch.context()).setattr(actor, "Sender", partial(ws.Sender, store=store))
    _kept["actor"] = trainer = actor.Trainer(0, dp=1, fsdp=1, device=device, threads=1)
    options = {"learning_rate": 1e-2, "seed": 0, "stage_timeout_s": PATIENCE_S, "silence_s": PATIENCE_S}
    trainer.start(address, tiny_model(), resume=None, archive=None, channel="policy", transport="auto", **options)
    stack.callback(_clear_sharding_prop_cache)  # It would hand the worker's next group this one's mesh.
    stack.callback(torch.distributed.destroy_process_group)
    stack.callback(trainer._sender.close)


def start_rollout(device, store):
    from weightsync.rollout import actor

    _kept["stack"] = stack = ExitStack()
    stack.enter_context(pytest.MonkeyPatch.context()).setattr(actor, "Receiver", partial(ws.Receiver, store=store))
    _kept["actor"] = rollout = actor.Rollout(
        tiny_model(), replica="r", dtype="bfloat16", device=device, threads=1, seed=1
    )
    rollout.start(channel="policy", transport="auto", silence_s=PATIENCE_S)
    stack.callback(rollout._receiver.close)


def call(method, arguments, options):
    return getattr(_kept["actor"], method)(*arguments, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_trainer_and_the_rollout_of_the_job(workers, device):
    from weightsync.job.check import digests
    from weightsync.trainers.grpo import Sample

    def on(worker, method, *arguments, **options):
        return workers[worker].submit(call, method, arguments, options).result()

    host, history = serve("127.0.0.1", 0), []
    store = f"{host.host}:{host.port}"
    try:
        starts = workers[0].submit(start_trainer, device, store, (host.host, host.port))
        workers[1].submit(start_rollout, device, store).result()
        starts.result()
        for step in (1, 2):
            assert on(0, "sync", step).delivered == ("r",)
            [replies] = on(1, "generate", [[1, 2]], group_size=4, num_tokens=2, min_version=step).groups
            assert (replies.versions == step).all()
            history.append(on(1, "inspect", digests))
            assert on(0, "inspect", partial(digests, like=history[-1])) == history[-1]
            rows = zip(replies.tokens.tolist(), replies.logprobs.tolist(), (1.0, -1.0, 0.5, -0.5), strict=True)
            on(0, "train", [Sample([1, 2], *row) for row in rows])
        assert history[0] != history[1]
    except BaseException:
        workers[0].kill()
        workers[1].kill()
        raise
    for worker in (0, 1):
        workers[worker].submit(close).result()
