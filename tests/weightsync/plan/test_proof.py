import pytest
import torch

from tests.weightsync.plan.harness import blank, distinct, faults, manifests, meta, part, sync
from weightsync._native.copies import nbytes
from weightsync.errors import PlanError
from weightsync.plan import Sources, traffic
from weightsync.plan.names import explain_missing
from weightsync.shard import Shard


def whole(*names, shape=(4, 4), dtype=torch.float32):
    return [Shard(name, meta(*shape, dtype=dtype)) for name in names]


def test_every_fault_is_listed_once_however_many_ranks_have_it():
    trainer = [*whole("fine", "shape", "cast"), Shard("hole", meta(2, 4), (4, 4))]
    rollout = [*whole("fine", "missing", "hole"), *whole("shape", shape=(5, 4)), *whole("cast", dtype=torch.int32)]
    found = faults([trainer], [rollout, rollout[::-1], rollout])
    assert sorted(fault.split(":")[0] for fault in found) == ["cast", "hole", "missing", "shape"]


def test_the_first_faults_show_every_kind():
    rollout = [*whole(*"abc"), *whole(*"def", shape=(5, 4)), *whole("g", dtype=torch.int32)]
    assert "".join(fault[0] for fault in faults([whole(*"defg")], [rollout])) == "adgbecf"


def test_traffic_refuses_what_the_proof_refuses():
    with pytest.raises(PlanError, match="b: no trainer has this name"):
        traffic(Sources(manifests([whole("a")])), manifests([whole("a"), whole("b")]))


def test_a_missing_name_comes_with_its_near_miss_and_the_remedies():
    trainer = whole(*(f"layers.{i}.{name}.weight" for i in range(30) for name in ("q_proj", "k_proj", "mlp")))
    typo, wrapped, vision = faults(
        [trainer], [whole("layers.7.qproj.weight", "layers.12._orig_mod.mlp.weight", "visual.weight")]
    )
    assert "(the nearest is layers.7.q_proj.weight)" in typo
    assert "(the nearest is layers.12.mlp.weight)" in wrapped
    assert vision.startswith("visual.weight: no trainer has this name; ")
    assert "frozen=" in vision
    assert "rename=" in vision


def test_a_name_that_is_already_matched_is_no_near_miss():
    [fault] = faults([whole("layer.1.w", "layer.2.weight")], [whole("layer.1.w", "layer.2.w")])
    assert "nearest is layer.2.weight" in fault


def test_a_prefix_is_noticed_on_either_side_even_among_many_names():
    names = ["w", *(f"model.layers.{i}.experts.{e}.weight" for i in range(100) for e in range(300))]
    prefixed = [f"language_model.{name}" for name in names]
    for name, fault in zip(names, explain_missing(prefixed, names), strict=True):
        assert f"they have {name}, without the prefix 'language_model.'" in fault
    for name, fault in zip(prefixed[1:], explain_missing(names[1:], prefixed), strict=True):
        assert f"they have {name}, with the prefix 'language_model.'" in fault


def test_trainers_with_nothing_are_reported():
    [fault] = faults([[]], [whole("w")])
    assert fault.startswith("w: no trainer has this name;")


def test_a_hole_is_located_and_counted():
    trainers = [[Shard("w", meta(3, 4), (8, 4))], [Shard("w", meta(3, 4), (8, 4), (5, 0))]]
    [fault] = faults(trainers, [[Shard("w", meta(2, 4), (8, 4))], [Shard("w", meta(6, 2), (8, 4), (2, 2))]])
    assert fault.startswith("w: no trainer holds [3:5, 2:4], which leaves 4 elements of [2:8, 2:4] on rollout rank 1")


def test_a_hole_that_nobody_wants_is_no_fault():
    weight = blank(2, 4)
    sync([[part("w", distinct(8, 4), 0, 0, 3)]], [[Shard("w", weight, (8, 4), (1, 0))]])
    assert torch.equal(weight, distinct(8, 4)[1:3])


@pytest.mark.parametrize(
    ("ours", "transposed"), [((101, 4), False), ((4, 100), True), ((400,), False), ((100, 4, 1), False)]
)
def test_full_shapes_must_be_equal(ours, transposed):
    [fault] = faults([whole("w", shape=(100, 4))], [whole("w", shape=ours)])
    assert f"[100, 4] on the trainers but {list(ours)} on rollout rank 0" in fault
    assert ("transposed" in fault) == transposed


def test_undeclared_sharding_is_refused():
    [fault] = faults([whole("fc2", shape=(8, 4))] * 2, [whole("fc2", shape=(8, 8))])
    assert "declares the checkpoint's `shape`" in fault


def test_trainers_must_agree_on_a_shape():
    trainers = [[Shard("w", meta(4), (8,))], [Shard("w", meta(4), (9,), (4,))]]
    [fault] = faults(trainers, [whole("w", shape=(8,))])
    assert "[8] on rank 0, and [9] on rank 1" in fault


def test_a_cast_that_loses_the_kind_of_number_is_refused():
    [fault] = faults([whole("w")], [whole("w", dtype=torch.int64)])
    assert "float32 cannot be cast to the rollout's int64" in fault


def test_replicas_must_agree_on_a_dtype():
    [fault] = faults([whole("w"), whole("w", dtype=torch.bfloat16)], [whole("w")])
    assert "float32 on rank 0 and as bfloat16 on rank 1" in fault


def test_two_memories_on_one_rank_may_not_claim_the_same_elements():
    square = meta(4, 4)
    for second in (meta(4, 4), square.T):
        [fault] = faults([[], [Shard("w", square), Shard("w", second)]], [whole("w")])
        assert "trainer rank 1 has two shards" in fault


def test_one_memory_may_be_listed_twice():
    held, weight = distinct(4, 4), blank(4, 4)
    sync([[Shard("w", held), Shard("w", held), Shard("w", held[1:3], (4, 4), (1, 0))]], [[Shard("w", weight)] * 2])
    assert torch.equal(weight, held)


def test_faults_of_unwanted_tensors_are_ignored():
    weight = blank(2)
    junk = [Shard("junk", distinct(4)), Shard("junk", distinct(4)), Shard("junk", distinct(5, dtype=torch.int8))]
    sync([[*junk, Shard("w", distinct(2))]], [[Shard("w", weight)]])
    assert torch.equal(weight, distinct(2))


def tied(tensor):
    return [Shard("embed", tensor), Shard("head", tensor)]


def test_a_tied_source_fills_an_untied_destination():
    embed, head = blank(16, 4), blank(16, 4)
    sync([tied(distinct(16, 4))], [[Shard("embed", embed), Shard("head", head)]])
    assert torch.equal(torch.stack([embed, head]), distinct(16, 4).expand(2, 16, 4))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("stages", [[[0]], [[1]], [[0, 1]], [[0], [0]], [[0], [0, 1]], [[1], [0, 1], [0]]])
def test_a_tied_destination_is_written_once(stages, packed):
    weight = blank(16, 4)
    trainers = [[shard for index, shard in enumerate(tied(distinct(16, 4))) if index in stage] for stage in stages]
    routes = sync(trainers, [tied(weight)], packed=packed)
    assert sum(nbytes(copies).sum() for [copies] in routes) == weight.nbytes
    assert torch.equal(weight, distinct(16, 4))


@pytest.mark.parametrize("trainers", [[whole("embed", "head")], [whole("embed"), whole("head")]])
def test_a_tied_destination_refuses_sources_that_may_differ(trainers):
    [fault] = faults(trainers, [tied(meta(4, 4))])
    assert fault.startswith("head: rollout rank 0 holds [0:4, 0:4] in the same memory as embed")


def test_one_memory_cannot_hold_two_boxes_of_a_tensor():
    half = meta(2, 4)
    [fault] = faults([whole("w")], [[Shard("w", half, (4, 4)), Shard("w", half, (4, 4), (2, 0))]])
    assert "holds [2:4, 0:4] in the same memory as w[0:2, 0:4]" in fault


def test_one_memory_under_different_boxes_does_not_tie_two_tensors():
    half = meta(2, 4)
    shared = [Shard("embed", half, (4, 4)), Shard("head", half, (4, 4), (2, 0))]
    rest = [Shard("embed", meta(2, 4), (4, 4), (2, 0)), Shard("head", meta(2, 4), (4, 4))]
    [fault] = faults([shared, rest], [tied(meta(4, 4))])
    assert "their values may differ" in fault


def test_a_tied_destination_takes_the_name_that_is_whole():
    top, weight = distinct(4, 4)[:2], blank(4, 4)
    trainers = [[Shard(name, top, (4, 4)) for name in ("embed", "head")], [part("head", distinct(4, 4), 0, 2, 4)]]
    sync(trainers, [tied(weight)])
    assert torch.equal(weight, distinct(4, 4))


def test_a_tied_destination_with_no_source_lists_both_names():
    assert [fault.split(":")[0] for fault in faults([whole("w")], [tied(meta(4, 4))])] == ["embed", "head"]
