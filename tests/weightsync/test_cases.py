"""Inputs that are known to break weight sync, from one end to the other."""

import random
from itertools import pairwise, product

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weightsync as ws
from tests.channels import (
    MODES,
    PATIENCE_S,
    SENTINEL,
    Channel,
    assert_blank,
    assert_same_bits,
    assert_serves,
    blank,
    break_write,
    deliver,
    in_background,
    split,
    train,
    trained,
    values,
)
from tests.channels import channel as channel

VERSIONS = (1, 2)


def sentinels(*shape, dtype=torch.float32):
    return torch.full(shape, SENTINEL, dtype=dtype)


# ---- Names ----


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", ["ep", "tp"])
def test_fused_experts_arrive_with_gate_before_up(channel, transport, layout, transposed):
    shapes = {"gate_up_proj": (4, 8, 8), "down_proj": (4, 8, 4)}

    def memory(*shape):
        return sentinels(*shape).mT.contiguous().mT if transposed else sentinels(*shape)

    def engine(rank):
        if layout == "ep":
            w13, w2 = memory(2, 8, 8), memory(2, 8, 4)
            boxes = [("gate_up_proj", w13, (2 * rank, 0, 0)), ("down_proj", w2, (2 * rank, 0, 0))]
        else:
            w13, w2 = memory(4, 4, 8), memory(4, 8, 2)
            boxes = [("gate_up_proj", w13[:, :2], (0, 2 * rank, 0)), ("gate_up_proj", w13[:, 2:], (0, 4 + 2 * rank, 0))]
            boxes.append(("down_proj", w2, (0, 0, 2 * rank)))
        return w13, w2, [ws.Shard(name, view, shapes[name], offset) for name, view, offset in boxes]

    w13, w2, shards = zip(*map(engine, range(2)), strict=True)
    source = split(trained(0, shapes), 2)
    trainers, replica = channel.trainers(source), channel.replica("a", shards)
    for version in VERSIONS:
        train(source, version)
        deliver(trainers, replica)
        gate_up, down = trained(version, shapes).values()
        for rank in range(2):
            halves = torch.cat([half.chunk(2, 1)[rank] for half in gate_up.chunk(2, 1)], 1)
            assert_same_bits(w13[rank], gate_up.chunk(2)[rank] if layout == "ep" else halves)
            assert_same_bits(w2[rank], down.chunk(2, 0 if layout == "ep" else 2)[rank])


def test_wrappers_prefixes_resolve_and_a_vision_weight_must_be_declared_frozen(channel):
    layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    trainer = nn.Sequential(torch.compile(layers[0], backend="eager"), checkpoint_wrapper(layers[1]))
    plain = nn.Sequential(*layers).state_dict()
    served, visual = blank({name: tensor.shape for name, tensor in plain.items()}), blank({"visual.weight": (4, 4)})
    sender = channel.sender(trainer)
    with channel.receiver(served | visual), pytest.raises(ws.PlanError, match=r"(?s)visual\.weight.*frozen"):
        sender.sync()
    receiver = channel.receiver(served | visual, frozen="visual.*")
    for version in VERSIONS:
        train(plain, version)
        deliver(sender, receiver)
        assert_serves(served, version)
        assert_blank(visual)


def test_persistent_buffers_are_sent_and_others_left_alone(channel):
    def layer(value):
        module = nn.Linear(4, 4)
        module.register_buffer("bias_correction", torch.full((4,), value))
        module.register_buffer("table", torch.full((8,), value), persistent=False)
        return module

    trainer, served = layer(0.0), layer(float(SENTINEL))
    sender, receiver = channel.sender(trainer), channel.receiver(served)
    for version in VERSIONS:
        train(trainer.state_dict(), version)
        deliver(sender, receiver)
        assert_serves(served.state_dict(), version)
        assert_blank({"table": served.table})


# ---- Tied weights ----


def embeddings(tied):
    embed = sentinels(16, 4)
    return {"embed": embed, "head": embed if tied else embed.clone()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tied", [False, True])
def test_a_tied_source_fills_both_names_and_writes_each_byte_once(channel, tied, mode):
    source, served = embeddings(tied=True), embeddings(tied)
    sender, receiver = channel.sender(source), channel.receiver(served, mode=mode)
    for version in VERSIONS:
        source["embed"].copy_(expected := values("embed", (16, 4), version))
        assert deliver(sender, receiver).nbytes == expected.nbytes * (1 if tied else 2)
        assert_same_bits(served["embed"], expected)
        assert_same_bits(served["head"], expected)


def test_a_tied_destination_of_untied_sources_is_refused(channel):
    channel.receiver(served := embeddings(tied=True))
    with pytest.raises(ws.PlanError, match=r"embed.*head|head.*embed"):
        channel.sender(trained(1, {"embed": (16, 4), "head": (16, 4)})).sync()
    assert_blank(served)


# ---- Shard arithmetic ----


def test_grouped_qkv_rows_are_sorted_into_q_then_k_then_v(channel):
    def parts(tensor, sizes, rank, world_size):
        return [
            ws.Shard(name, view, (world_size * len(view), 8), (rank * len(view), 0))
            for name, view in zip("qkv", tensor.split(sizes), strict=True)
        ]

    grouped, fused = torch.arange(16.0)[:, None].repeat(1, 8), sentinels(16, 8)
    trainers = channel.trainers([parts(half, [4, 2, 2], rank, 2) for rank, half in enumerate(grouped.chunk(2))])
    receiver = channel.receiver(parts(fused, [8, 4, 4], 0, 1))
    for _ in VERSIONS:
        grouped += 100
        deliver(trainers, receiver)
        assert_same_bits(fused, grouped[[0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]])


def test_kv_heads_are_repeated_on_neighbouring_ranks(channel, transport):
    shapes = {"k": (8, 32), "k_bias": (8,), "k_norm": (8,)}
    served = {name: [sentinels(4, *shape[1:]) for _ in range(4)] for name, shape in shapes.items()}
    shards = [
        [
            ws.Shard(name, served[name][rank], shape, (4 * (rank // 2), 0)[: len(shape)])
            for name, shape in shapes.items()
        ]
        for rank in range(4)
    ]
    source = split(trained(0, shapes), 2)
    trainers, replica = channel.trainers(source), channel.replica("a", shards)
    for version in VERSIONS:
        train(source, version)
        deliver(trainers, replica)
        for name, shape in shapes.items():
            heads = values(name, shape, version).unflatten(0, (2, 4))
            assert_same_bits(torch.stack(served[name]), heads[[0, 0, 1, 1]], name)


@pytest.mark.parametrize("mode", MODES)
def test_the_padding_of_a_vocabulary_neither_travels_nor_is_written(channel, mode):
    def unpadded(pieces):
        starts = [min(rank * len(piece), 100) for rank, piece in enumerate(pieces)]
        return [
            [ws.Shard("embed", piece[: 100 - start], (100, 4), (start, 0))]
            for piece, start in zip(pieces, starts, strict=True)
        ]

    source, served = unpadded([torch.full((128, 4), torch.nan) for _ in range(2)]), [sentinels(32, 4) for _ in range(4)]
    trainers, replica = channel.trainers(source), channel.replica("a", unpadded(served), mode=mode)
    for version in VERSIONS:
        train(source, version)
        deliver(trainers, replica)
        assert_same_bits(torch.cat(served), torch.cat([values("embed", (100, 4), version), sentinels(28, 4)]))


def test_ranks_that_hide_their_sharding_are_refused_before_any_write(channel):
    trainers = channel.trainers([trained(rank, {"fc2": (8, 4)}) for rank in range(2)])
    channel.receiver(served := blank({"fc2": (8, 8)}))
    assert [type(attempt.exception()) for attempt in trainers.attempt("sync")] == [ws.PlanError] * 2
    assert_blank(served)


def test_an_expert_in_two_slots_fills_both_and_a_new_map_needs_a_new_replica(channel):
    source, slots = trained(0, {f"expert.{index}": (4, 4) for index in range(4)}), sentinels(6, 4, 4)
    sender = channel.sender(source)
    for version, experts in enumerate([[0, 1, 2, 3, 0, 1], [2, 3, 0, 1, 2, 3]], 1):
        train(source, version)
        with channel.receiver(
            [ws.Shard(f"expert.{e}", slot) for e, slot in zip(experts, slots, strict=True)]
        ) as engine:
            deliver(sender, engine)
        assert_same_bits(slots, torch.stack(list(source.values()))[experts])


# ---- Dtypes and sizes ----


def test_only_what_the_destination_keeps_narrower_is_rounded(channel, transport):
    source = {"bias": 7 + torch.arange(64) / 1024, "count": torch.tensor([2**40 + 1]), "master": torch.randn(4, 4)}
    served = {name: torch.full_like(tensor, SENTINEL) for name, tensor in source.items()}
    served["master"] = served["master"].bfloat16()
    sender, receiver = channel.sender(source), channel.receiver(served)
    for _ in VERSIONS:
        for tensor in source.values():
            tensor += 2
        deliver(sender, receiver)
        for name, tensor in served.items():
            assert_same_bits(tensor, source[name].to(tensor.dtype), name)


@pytest.mark.parametrize("mode", MODES)
def test_odd_tensors_keep_their_shapes_dtypes_and_bits(channel, transport, mode):
    kinds = [((3,), "bfloat16"), ((), "float32"), ((1,), "bool"), ((2,), "int64"), ((0, 4), "float32")]
    source, served = {}, {}
    for index, (shape, dtype) in enumerate([*kinds, ((5,), "float8_e4m3fn")]):
        source |= trained(0, {str(index): shape}, getattr(torch, dtype))
        served |= blank({str(index): shape}, getattr(torch, dtype))
    sender, receiver = channel.sender(source), channel.receiver(served, mode=mode)
    for version in (1, 2, 3):
        train(source, version)
        sender.sync_async()
        assert receiver.swap(version) == version
        assert_serves(served, version)


@pytest.mark.parametrize("mode", MODES)
def test_tensors_larger_than_a_frame_are_cut_cast_and_strided_exactly(channel, transport, mode):
    shapes = {"w": (1031, 3079)}
    source, served = split(trained(0, shapes), 2, dim=1), split(blank(shapes, torch.bfloat16), 2)
    trainers, replica = channel.trainers(source), channel.replica("a", served, mode=mode)
    for version in VERSIONS:
        train(source, version)
        assert sum(report.nbytes for report in deliver(trainers, replica)) == 1031 * 3079 * 2
        assert_serves(served, version, torch.float32)


# ---- False success ----


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_a_failed_write_names_the_replica_and_changes_nothing_that_it_serves(channel, transport, mode, monkeypatch):
    source, served = split(trained(1), 2), split(blank(), 2, dim=-1)
    trainers, replica = channel.trainers(source), channel.replica("east", served, mode=mode)
    for version in (1, 3, 5):
        train(source, version)
        deliver(trainers, replica)
        train(source, "lost")
        break_write(monkeypatch, number=3)
        for attempt in trainers.attempt("sync"):
            with pytest.raises(ws.TransportError, match=r"replica 'east'.*the link broke"):
                attempt.result()
        assert replica.swap() == version
        assert_serves(served, version)


def test_two_jobs_with_the_same_names_get_only_their_own_weights(channel, transport):
    with Channel(transport=transport) as other_store:
        jobs = [(channel, "policy"), (channel, "policy/roster"), (other_store, "policy")]
        served = [blank() for _ in jobs]
        receivers = [
            job.receiver(each, channel=name, replica="a") for (job, name), each in zip(jobs, served, strict=True)
        ]
        senders = [job.sender(trained(seed), channel=name) for seed, (job, name) in enumerate(jobs)]
        for version in VERSIONS:
            assert [sync.result(PATIENCE_S).version for sync in [in_background(each.sync) for each in senders]] == [
                version
            ] * 3
            for seed, receiver in enumerate(receivers):
                assert receiver.swap() == version
                assert_serves(served[seed], seed)


# ---- Random layouts ----


def random_boxes(rng, shape):
    """A grid of (offset, size) that covers the shape."""
    edges = [sorted([0, size, *(rng.randint(0, size) for _ in range(rng.randint(0, 2)))]) for size in shape]
    for cell in product(*map(pairwise, edges)):
        yield [start for start, _ in cell], [stop - start for start, stop in cell]


def random_view(rng, size, dtype):
    """A view with permuted, padded or stepped strides, and the memory around it."""
    order, step = rng.sample(range(len(size)), len(size)), rng.choice([1, 1, 2])
    memory = sentinels(*(step * size[dim] + rng.randint(0, 1) for dim in order), dtype=dtype)
    view = memory[tuple(slice(0, step * size[dim], step) for dim in order)]
    return view.permute([order.index(dim) for dim in range(len(size))]), memory


def random_layout(rng, shapes, dtypes):
    """Each rank's shards, some boxes on several ranks, and all their memory."""
    by_rank, memories = [[] for _ in range(rng.randint(1, 3))], []
    for name, shape in shapes.items():
        dtype = rng.choice(dtypes)
        for offset, size in random_boxes(rng, shape):
            for shards in rng.sample(by_rank, rng.randint(1, len(by_rank))):
                view, memory = random_view(rng, size, dtype)
                shards.append(ws.Shard(name, view, shape, offset))
                memories.append(memory)
    return by_rank, memories


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_arrive_exactly_and_touch_nothing_else(channel, transport, seed):
    rng = random.Random(f"{seed} {transport}")
    shapes = {f"t{index}": [rng.randint(1, 9) for _ in range(rng.randint(0, 3))] for index in range(rng.randint(1, 5))}
    source, _ = random_layout(rng, shapes, [torch.float32])
    layouts = [random_layout(rng, shapes, [torch.float32, torch.bfloat16, torch.float16]) for _ in range(2)]
    trainers = channel.trainers(source, min_replicas=2)
    replicas = [channel.replica(f"r{i}", served, mode=rng.choice(MODES)) for i, (served, _) in enumerate(layouts)]
    for version in (1, 2, 3):
        train(source, version)
        deliver(trainers, *replicas)
        for served, memories in layouts:
            assert_serves(served, version, torch.float32)
            written = sum(int((memory != SENTINEL).sum()) for memory in memories)
            assert written == sum(shard.tensor.numel() for shards in served for shard in shards)
