"""Small engines, each with a loader of a kind that real ones have."""

import torch
from torch import nn

import weightsync as ws
from tests.channels import SENTINEL, assert_same_bits, deliver, train, trained


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(torch.full(shape, SENTINEL).to(dtype), requires_grad=False)


def meta(shapes, dtype=torch.float32):
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}


class Engine(nn.Module):
    """Has parameters of `shapes`, and calls `load(engine, name, tensor)` for each tensor of a checkpoint."""

    def __init__(self, shapes, load=None, dtype=torch.float32):
        super().__init__()
        for path, shape in shapes.items():
            module, (*parents, key) = self, path.split(".")
            for name in parents:
                if not hasattr(module, name):
                    module.add_module(name, nn.Module())
                module = getattr(module, name)
            module.register_parameter(key, parameter(*shape, dtype=dtype))
        self.load, self.pending, self.given = load or copy_by_name, {}, []

    def load_weights(self, weights):
        for name, tensor in weights:
            self.given.append(name)
            self.load(self, name, tensor)


def copy_by_name(engine, name, tensor):
    engine.get_parameter(name).data.copy_(tensor)


def all_tensors(model):
    """Parameters, buffers and plain attributes."""
    plain = {
        f"{prefix}.{key}": value
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return dict(model.named_parameters()) | dict(model.named_buffers()) | plain


def assert_same_state(model, reference):
    ours, theirs = all_tensors(model), all_tensors(reference)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert_same_bits(tensor, theirs[name], name)


def traced(channel, model, checkpoint, **options):
    return channel._open(lambda weights, **all: ws.TracedReceiver(weights, checkpoint, **all), model, options)


def follow(channel, make, shapes, dtype=torch.float32, **options):
    """`make()` must be unchanged by its receiver, and after each sync equal one that loaded the same weights."""
    model, source = make(), trained(0, shapes, dtype)
    receiver, sender = traced(channel, model, meta(shapes, dtype), **options), channel.sender(source)
    assert_same_state(model, make())
    addresses = {name: tensor.data_ptr() for name, tensor in all_tensors(model).items()}
    for version in (1, 2):
        train(source, version)
        deliver(sender, receiver)
        cold = make()
        with torch.inference_mode():
            cold.load_weights(trained(version, shapes, dtype).items())
        assert_same_state(model, cold)
        assert addresses.items() <= {name: tensor.data_ptr() for name, tensor in all_tensors(model).items()}.items()
    return receiver
