"""What `shards` makes of real Megatron-Core models, and what it refuses."""

from copy import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import weightsync as ws
from tests.weightsync.weights.megatron.rig import VOCAB, Job, build, megatron, wrap
from tests.weightsync.weights.reference import assert_holds, assert_views


def numbered_rows():
    options = {"num_attention_heads": 4, "kv_channels": 2, "ffn_hidden_size": 4}
    with megatron(job := Job("Llama", tp=2, options=options)), torch.no_grad():
        [model] = build(job)
        layer = model.decoder.layers[0]
        for linear in (layer.self_attention.linear_qkv, layer.mlp.linear_fc1):
            linear.bias.copy_(torch.arange(len(linear.bias)) + dist.get_rank() * len(linear.bias))
            linear.weight.copy_(linear.bias[:, None])
        assert_views(shards := ws.shards(model), model)
        return [(each.name, each.tensor.clone(), each.shape, each.offset) for each in shards]


def test_grouped_qkv_and_fused_gate_and_up_rows_are_sorted(workers):
    rows = {"self_attn.q": [0, 1, 2, 3, 8, 9, 10, 11], "self_attn.k": [4, 5, 12, 13], "self_attn.v": [6, 7, 14, 15]}
    rows |= {"mlp.gate": [0, 1, 4, 5], "mlp.up": [2, 3, 6, 7]}
    expected = {}
    for stem, numbers in rows.items():
        expected[f"model.layers.0.{stem}_proj.bias"] = bias = torch.tensor(numbers).float()
        expected[f"model.layers.0.{stem}_proj.weight"] = bias[:, None].expand(-1, 16)
    held = [fields for rank in workers.run(numbered_rows, 2) for fields in rank]
    assert_holds([ws.Shard(*fields) for fields in held if fields[0] in expected], expected)


def shapes(weights):
    return {shard.name: shard.shape for shard in ws.shards(weights)}


def nested():
    with megatron(job := Job("Qwen3Moe", pp=2, vpp=2, options={"bf16": True})):
        chunks = build(job, VOCAB)
        actor = nn.ModuleDict({"llm": nn.ModuleList(map(wrap, chunks)), "value": nn.Linear(16, 1, bias=False)})
        return shapes(chunks), shapes(torch.compile(actor, backend="eager"))


def test_chunks_in_other_modules_keep_their_global_layer_numbers(workers):
    for (alone, inside), layers in zip(workers.run(nested, 2), [{"0", "2"}, {"1", "3"}], strict=True):
        assert {name.split(".")[2] for name in alone if ".layers." in name} == layers
        assert inside == {f"llm.{name}": shape for name, shape in alone.items()} | {"value.weight": (1, 16)}


def with_configs_of_their_own():
    with megatron(job := Job("Llama", pp=2, vpp=2)):
        chunks = build(job)
        chunks[1].config = copy(chunks[1].config)
        chunks[0].config.vocab_size = VOCAB
        return shapes(chunks)


def test_one_chunks_vocabulary_size_serves_all(workers):
    assert workers.run(with_configs_of_their_own, 2)[1]["lm_head.weight"] == (VOCAB, 16)


def critics():
    with megatron(job := Job("Llama")):
        first, second = build(job) + build(job)
        first.config.vocab_size = VOCAB
        first.output_layer, second.value_head = nn.Linear(16, 1), nn.Linear(16, 1)
        return shapes(nn.ModuleList([first, second]))


def test_whole_models_in_a_list_stay_apart_and_value_heads_are_listed(workers):
    [found] = workers.run(critics, 1)
    assert found["0.model.embed_tokens.weight"] == (VOCAB, 16)
    assert found["0.lm_head.weight"] == found["1.value_head.weight"] == (1, 16)


def with_and_without_mtp():
    with megatron(job := Job("Qwen3Moe", pp=2)):
        return shapes(build(replace(job, options={"mtp_num_layers": 1}))), shapes(build(job))


def test_multi_token_prediction_keeps_megatrons_names_and_changes_no_other(workers):
    predicting, plain = workers.run(with_and_without_mtp, 2)[1]
    added = predicting.keys() - plain.keys()
    assert {name for name in added if not name.startswith("mtp.")} == {"model.embed_tokens.weight"} < added
    assert plain.items() < predicting.items()


# ---- Refusals ----


def with_option(model, option):
    setattr(model.config, option, True)
    return model


def with_adapter(model):
    model.decoder.layers[1].self_attention.adapter = nn.Linear(16, 2, bias=False)
    return model


def with_hidden_adapter(model):
    model.embedding.word_embeddings.adapter = nn.Linear(16, 2, bias=False)
    return model


def with_saved_copy(model):
    saved = model.sharded_state_dict()
    saved["output_layer.weight"].data = model.output_layer.weight.clone()
    model.sharded_state_dict = lambda **_: saved
    return model


def with_computing_factory(model):
    saved, name = model.sharded_state_dict(), "decoder.layers.0.mlp.linear_fc1.weight"
    split = saved[name].build_fn
    saved[name] = replace(saved[name], build_fn=lambda key, tensor, *rest: split(key, tensor + 1, *rest))
    model.sharded_state_dict = lambda **_: saved
    return model


def with_other_heads(model):
    model.config.num_query_groups = 4
    return model


def with_fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (1,)))


def with_another_data_parallel(model):
    from megatron.core.distributed.data_parallel_base import _BaseDataParallel

    return _BaseDataParallel(model.config, model)


def of_another_version(model):
    del model.pg_collection
    return model


OPTIONS = ["layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate", "fp8_param", "fp4_param"]
REFUSALS = {f"has {option}": lambda model, option=option: with_option(model, option) for option in OPTIONS} | {
    r"layers\.1\.self_attention\.adapter\.weight: its place": with_adapter,
    r"word_embeddings\.adapter\.weight: .* leaves this parameter out": with_hidden_adapter,
    r"output_layer\.weight: .* other than the model's own tensor": with_saved_copy,
    r"linear_fc1\.weight: its checkpoint is computed": with_computing_factory,
    "linear_qkv has 48 rows, not the 4 groups": with_other_heads,
    "FSDP over a Megatron model": with_fsdp,
    "_BaseDataParallel is not supported": with_another_data_parallel,
    "pg_collection.* megatron-core 0.16.1": of_another_version,
    "the same vp_stage": lambda model: [model, model],
    "the model: a TransformerBlock holds": lambda model: model.decoder,
    "0: a ColumnParallelLinear holds": lambda model: nn.Sequential(model.output_layer),
    "_extra_state: got None": lambda model: model.state_dict(),
}


def read_refused(message):
    with megatron(job := Job("Llama", options={"num_layers": 2})):
        ws.shards(REFUSALS[message](*build(job)))


@pytest.mark.parametrize("message", REFUSALS)
def test_what_might_be_read_wrongly_is_refused(workers, message):
    with pytest.raises(ws.PlanError, match=message):
        workers.run(read_refused, 1, message)
