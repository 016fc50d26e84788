import pytest
import torch

import weightsync as ws
from tests.blocks import quantised
from tests.channels import assert_same_bits, blank, train, trained
from tests.channels import channel as channel

SHAPES = {"model.embed": (4, 3), "model.norm": (3,), "modelling": (2,), "value_head.weight": (1, 3)}


@pytest.mark.parametrize(
    ("rename", "names"),
    [
        ({"model": "lm.model"}, ["lm.model.embed", "lm.model.norm", "modelling", "value_head.weight"]),
        ({"model.": "", "model.norm": "ln", "value_head": None}, ["embed", "ln", "modelling", None]),
        ({"": "lm.", "modelling": None}, ["lm.model.embed", "lm.model.norm", None, "lm.value_head.weight"]),
        (lambda name: name.upper() if "." in name else None, ["MODEL.EMBED", "MODEL.NORM", None, "VALUE_HEAD.WEIGHT"]),
    ],
)
def test_tensors_arrive_under_their_new_names(channel, rename, names):
    source = trained(0, SHAPES)
    pairs = [(old, new) for old, new in zip(SHAPES, names, strict=True) if new]
    served = blank({new: SHAPES[old] for old, new in pairs})
    sender, receiver = channel.sender(source, rename=rename), channel.receiver(served)
    for version in (1, 2):
        source["model.norm"] = torch.empty(3)
        train(source, version)
        receiver.swap(sender.sync().version)
        for old, new in pairs:
            assert_same_bits(served[new], source[old], new)


def checkpoint(seed, block):
    """Only a pair with blocks of 128x128 is listed as one shard."""
    pairs = {name: quantised(weight, block) for name, weight in trained(seed, {"a": (8, 8), "b": (8, 8)}).items()}
    return {name + end: part for name in pairs for end, part in zip(("", "_scale_inv"), pairs[name], strict=True)}


@pytest.mark.parametrize("block", [(128, 128), (4, 4)])
@pytest.mark.parametrize("rename", [{"a": "b", "b": "a"}, {"a": "b", "b": "a"}.get], ids=["mapping", "function"])
def test_fp8_scales_go_with_their_weight(channel, block, rename):
    source, served = checkpoint(0, block), checkpoint(9, block)
    sender, receiver = channel.sender(source, rename=rename), channel.receiver(served)
    for version in (1, 2):
        source.update(checkpoint(version, block))
        receiver.swap(sender.sync().version)
        for old, new in (("a", "b"), ("b", "a"), ("a_scale_inv", "b_scale_inv"), ("b_scale_inv", "a_scale_inv")):
            assert_same_bits(served[new], source[old], new)


@pytest.mark.parametrize("block", [(128, 128), (4, 4)])
def test_a_renamed_fp8_weight_is_not_cast_without_its_scales(channel, block):
    channel.receiver(blank({"c": (8, 8)}))
    with pytest.raises(ws.PlanError, match=r"c: .*would lose its scales"):
        channel.sender(checkpoint(0, block), rename={"a": "c", "a_scale_inv": None}).sync()


def test_a_tensor_that_is_left_out_is_not_offered(channel):
    channel.receiver(blank(SHAPES))
    with pytest.raises(ws.PlanError, match=r"value_head\.weight: no trainer has this name"):
        channel.sender(trained(0, SHAPES), rename={"value_head": None}).sync()


def test_two_tensors_cannot_take_one_name_unless_they_are_tied(channel):
    source = {"a": torch.zeros(2), "b": torch.ones(2)}
    with pytest.raises(ws.PlanError, match="b: rename gives this name to both a and b"):
        channel.sender(source, rename={"a": "b"})
    served = blank({"b": (2,)})
    receiver = channel.receiver(served)
    receiver.swap(channel.sender({"a": source["b"], "b": source["b"]}, rename={"a": "b"}).sync().version)
    assert served["b"].tolist() == [1, 1]


@pytest.mark.parametrize(("rename", "error"), [("a", TypeError), ({"a": 1}, TypeError), (len, ws.PlanError)])
def test_a_bad_rename_is_refused(channel, rename, error):
    with pytest.raises(error, match="rename"):
        channel.sender({"a": torch.zeros(2)}, rename=rename)
