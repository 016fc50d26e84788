"""Whole syncs of very many tensors, of a very large one, and of weights that exist only for a moment."""

import mmap

import pytest
import torch
from torch import nn

import weightsync as ws
from tests.channels import PATIENCE_S, assert_same_bits, deliver
from tests.channels import channel as channel


def experts(block, first):
    """A shard for each of the three tensors of each expert in `block`, which is [layer, expert, 3, 8, 8]."""
    return [
        ws.Shard(f"layers.{layer}.experts.{first + expert}.w{part}", tensor)
        for layer, by_expert in enumerate(block)
        for expert, parts in enumerate(by_expert)
        for part, tensor in enumerate(parts)
    ]


def test_many_replicated_experts_load_the_trainers_evenly_and_each_rank_gets_only_its_own(channel):
    source = torch.empty(48, 128, 3, 8, 8)
    served = [torch.full((48, 32, 3, 8, 8), -1.0) for _ in range(4)]
    trainers = channel.trainers([experts(source, 0)] * 4)
    replica = channel.replica("r", [experts(block, 32 * rank) for rank, block in enumerate(served)])
    for seed in (1, 2):
        source.view(-1).copy_(torch.arange(source.numel()) + seed)
        reports = deliver(trainers, replica)
        assert_same_bits(torch.cat(served, dim=1), source)
        assert [report.nbytes for report in reports] == [source.nbytes // 4] * 4


def test_a_tensor_of_more_than_4_gib_arrives(channel):
    def untouched():
        pages = mmap.mmap(-1, 65537 * 65536, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.uint8)

    source, served = untouched(), untouched()
    marks = torch.tensor([0, 1 << 31, 1 << 32, len(source) - 1])
    sender = channel.sender({"w": source.view(65537, 65536)})
    receiver = channel.receiver({"w": served.view(65537, 65536)}, mode="inplace")
    for values in ([1, 2, 3, 4], [5, 6, 7, 8]):
        source[marks] = torch.tensor(values, dtype=torch.uint8)
        deliver(sender, receiver)
        assert served[marks].tolist() == values
    assert served.view(torch.int64).count_nonzero() == len(marks)


def test_an_adapter_that_is_merged_only_until_sync_async_returns_is_applied_once(channel):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8, bias=False)), config).requires_grad_(False)
    served = nn.Sequential(nn.Linear(8, 8, bias=False))
    layer = model.base_model.model[0]
    base, a, b = layer.base_layer.weight, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    for tensor in (base, a, b):  # Small integers, so that merging and unmerging are exact.
        tensor.copy_(torch.randint(1, 9, tensor.shape, generator=torch.Generator().manual_seed(0)))
    model.merge_adapter()
    sender, receiver = channel.sender(model), channel.receiver(served)
    model.unmerge_adapter()
    for _ in range(3):
        b += 1
        expected = base + 2 * b @ a
        model.merge_adapter()
        future = sender.sync_async()
        model.unmerge_adapter()
        receiver.swap(future.result(PATIENCE_S).version)
        assert_same_bits(served[0].weight, expected)
