"""Real Megatron-Core models on gloo, filled from transformers models by code that shares nothing with the product's.

That filling is itself checked, by comparing the two libraries' logits.
"""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

VOCAB, PADDED = 20, 48  # At TP 2 and above, the last rank holds only padding.
TOKENS = torch.tensor([[3, 19, 0, 7, 11, 5, 7, 16]])

_TEXT = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 4, "rms_norm_eps": 1e-5}
_TEXT |= {"num_attention_heads": 8, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_GQA = _TEXT | {"num_key_value_heads": 2, "head_dim": 4}
_TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
_MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 8, "moe_router_topk": 2}
_DEEPSEEK = _TEXT | _TOP_2 | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_DEEPSEEK |= {"num_key_value_heads": 8, "kv_lora_rank": 4, "qk_nope_head_dim": 2, "qk_rope_head_dim": 4}
_DEEPSEEK |= {"v_head_dim": 6, "routed_scaling_factor": 1.0}
_MLA = _MOE | {"multi_latent_attention": True, "num_query_groups": 8, "qk_layernorm": True, "kv_lora_rank": 4}
_MLA |= {"qk_head_dim": 2, "qk_pos_emb_head_dim": 4, "v_head_dim": 6, "rope_type": "rope", "mscale_all_dim": 0.0}
_MLA |= {"moe_layer_freq": [0, 1, 1, 1], "moe_shared_expert_intermediate_size": 8}
_MLA |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}

# The arguments of transformers' config, and of Megatron's.
FAMILIES = {
    "Llama": (_GQA | {"attention_bias": True, "mlp_bias": True}, {"add_bias_linear": True}),
    "Qwen3": (_GQA | {"num_key_value_heads": 4}, {"qk_layernorm": True, "num_query_groups": 4}),
    "Arcee": (_GQA | {"hidden_act": "relu"}, {"gated_linear_unit": False, "activation_func": F.relu}),
    "Qwen3Moe": (_GQA | _TOP_2 | {"num_experts": 4}, _MOE | {"qk_layernorm": True}),
    "Mixtral": (_GQA | {"num_local_experts": 4, "rope_theta": 10000.0}, _MOE),
    "Qwen2Moe": (
        _GQA | _TOP_2 | {"num_experts": 4, "shared_expert_intermediate_size": 12},
        _MOE | {"add_qkv_bias": True, "moe_shared_expert_intermediate_size": 12, "moe_shared_expert_gate": True},
    ),
    "DeepseekV3": (_DEEPSEEK | {"q_lora_rank": 6}, _MLA | {"q_lora_rank": 6}),
    "DeepseekV3 without q_a": (_DEEPSEEK | {"q_lora_rank": None}, _MLA | {"q_lora_rank": None}),
}


@dataclass(frozen=True)
class Job:
    family: str
    tp: int = 1
    pp: int = 1
    vpp: int | None = None
    ep: int = 1
    etp: int | None = None
    tied: bool = False
    options: dict = field(default_factory=dict)


def reference(job, seed):
    """The transformers model. Its values are random, and large enough for any mistake to show in the logits."""
    import transformers

    kind = getattr(transformers, f"{job.family.split()[0]}ForCausalLM")
    model = kind(kind.config_class(**FAMILIES[job.family][0], tie_word_embeddings=job.tied))
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.3, generator=generator)
    return model.eval()


@contextmanager
def megatron(job):
    """Megatron's process groups, with the CPU standing in where it asks for the current GPU."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        from megatron.core import parallel_state, tensor_parallel

        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patch("torch.cuda.current_device", lambda: "cpu"))
        stack.enter_context(patch.object(torch.Tensor, "cuda", lambda tensor: tensor))
        stack.enter_context(patch.object(type(tensor_parallel.get_cuda_rng_tracker()), "fork", lambda *_: ExitStack()))
        # The package behind the older grouped experts is a CUDA kernel.
        kernels = {"grouped_gemm_is_available": lambda: True, "ops": SimpleNamespace(gmm=_grouped_matmul)}
        stack.enter_context(patch.multiple("megatron.core.transformer.moe.grouped_gemm_util", **kernels))
        # Megatron assumes these of a machine that has Transformer Engine.
        stack.enter_context(patch("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, create=True))
        stack.enter_context(patch("megatron.core.transformer.multi_latent_attention.HAVE_TE", False))
        stack.callback(parallel_state.destroy_model_parallel)
        parallel_state.initialize_model_parallel(
            job.tp,
            job.pp,
            job.vpp,
            expert_model_parallel_size=job.ep,
            expert_tensor_parallel_size=job.etp,
            create_gloo_process_groups=False,
        )
        yield parallel_state


def _grouped_matmul(rows, weights, counts, trans_b):
    return torch.cat([part @ weight for part, weight in zip(rows.split(counts.tolist()), weights, strict=True)])


def build(job, padded=PADDED):
    """This rank's model chunks."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
    from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

    options = {"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 8, "num_attention_heads": 8, "kv_channels": 4}
    options |= {"num_query_groups": 2, "normalization": "RMSNorm", "add_bias_linear": False}
    options |= {"gated_linear_unit": True, "activation_func": F.silu} | FAMILIES[job.family][1] | job.options
    config = (MLATransformerConfig if "kv_lora_rank" in options else TransformerConfig)(
        tensor_model_parallel_size=job.tp,
        pipeline_model_parallel_size=job.pp,
        virtual_pipeline_model_parallel_size=job.vpp,
        expert_model_parallel_size=job.ep,
        expert_tensor_parallel_size=job.etp,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        **options,
    )
    rank, stages = parallel_state.get_pipeline_model_parallel_rank(), range(job.vpp) if job.vpp else [None]
    chunks = [
        GPTModel(
            config,
            block := _with_attention(get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage), config),
            vocab_size=padded,
            max_sequence_length=16,
            pre_process=rank == 0 and stage == stages[0],
            post_process=rank == job.pp - 1 and stage == stages[-1],
            parallel_output=False,
            share_embeddings_and_output_weights=job.tied,
            position_embedding_type="rope",
            mtp_block_spec=get_gpt_mtp_block_spec(config, block, False, stage) if config.mtp_num_layers else None,
            vp_stage=stage,
        ).eval()
        for stage in stages
    ]
    config.bf16 |= config.moe_grouped_gemm  # Grouped experts insist on it, and only for their kernel's sake.
    return chunks


def wrap(chunk, **options):
    """As for training with the distributed optimizer, which moves all parameters into one buffer."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer.module import Float16Module

    inner = Float16Module(chunk.config, chunk) if chunk.config.bf16 else chunk
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, **options)
    return DistributedDataParallel(chunk.config, ddp_config, inner)


class _Attention(torch.nn.Module):
    """Without Transformer Engine, Megatron has no attention kernel for MLA. This one has no weights."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, *_, **__):
        heads = [each.permute(1, 2, 0, 3) for each in (q, k, v)]
        return F.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale).permute(2, 0, 1, 3).flatten(2)


def _with_attention(block, config):
    for layer in block.layer_specs if config.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = _Attention
    return block


@torch.no_grad()
def logits(chunks):
    """Runs the stages one after another. Every rank gets the result."""
    from megatron.core import parallel_state

    group, length = parallel_state.get_pipeline_model_parallel_group(), TOKENS.size(1)
    mask, passed = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1), [None]
    for chunk in chunks:
        for rank in range(group.size()):
            if rank == group.rank():
                chunk.set_input_tensor(passed[0])
                passed = [chunk(TOKENS, torch.arange(length)[None], mask)]
            dist.broadcast_object_list(passed, group=group, group_src=rank)
    return passed[0][..., :VOCAB]


# ---- From transformers' memory to Megatron's ----


@torch.no_grad()
def fill(chunks, state):
    from megatron.core import parallel_state

    tp = parallel_state.get_tensor_model_parallel_group()
    for chunk in chunks:
        for tensor in chunk.parameters():
            tensor.fill_(torch.nan)
        padding = torch.full((chunk.vocab_size - VOCAB, 16), torch.nan)
        if chunk.pre_process:
            _put(chunk.embedding.word_embeddings.weight, torch.cat([state["model.embed_tokens.weight"], padding]), tp)
        if chunk.post_process:
            _put(chunk.output_layer.weight, torch.cat([state["lm_head.weight"], padding]), tp)
            _put(chunk.decoder.final_layernorm.weight, state["model.norm.weight"])
        for layer in chunk.decoder.layers:
            own = _under(state, f"model.layers.{layer.layer_number - 1}.")
            _put(layer.input_layernorm.weight, own["input_layernorm.weight"])
            _put(layer.pre_mlp_layernorm.weight, own["post_attention_layernorm.weight"])
            _fill_attention(layer.self_attention, _under(own, "self_attn."), tp)
            (_fill_moe if hasattr(layer.mlp, "router") else _fill_mlp)(layer.mlp, _under(own, "mlp."), tp)


def _under(state, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _mine(tensor, group, dim=0):
    return tensor.chunk(group.size(), dim)[group.rank()]


def _put(parameter, whole, group=None, dim=0):
    if parameter is not None:
        parameter.copy_(_mine(whole, group, dim) if group else whole)


def _fill_attention(attention, state, tp):
    _put(attention.linear_proj.weight, state["o_proj.weight"], tp, 1)
    _put(attention.linear_proj.bias, state.get("o_proj.bias"))
    for kind in ("weight", "bias"):
        if f"k_proj.{kind}" in state:
            groups = [
                state[f"{each}_proj.{kind}"].unflatten(0, (attention.config.num_query_groups, -1)) for each in "qkv"
            ]
            _put(getattr(attention.linear_qkv, kind), torch.cat(groups, 1).flatten(0, 1), tp)
    others = {"q_norm": "q_layernorm", "k_norm": "k_layernorm", "q_a_layernorm": "q_layernorm"}
    if "kv_b_proj.weight" in state:
        others |= {"q_proj": "linear_q_proj", "q_a_proj": "linear_q_down_proj", "q_b_proj": "linear_q_up_proj"}
        others |= {"kv_a_proj_with_mqa": "linear_kv_down_proj", "kv_b_proj": "linear_kv_up_proj"}
        others |= {"kv_a_layernorm": "kv_layernorm"}
    for theirs, ours in others.items():
        if f"{theirs}.weight" in state:
            _put(getattr(attention, ours).weight, state[f"{theirs}.weight"], tp if "linear" in ours else None)


def _fill_mlp(mlp, state, tp):
    for kind in ("weight", "bias"):
        if halves := [state[name] for name in (f"gate_proj.{kind}", f"up_proj.{kind}") if name in state]:
            _put(getattr(mlp.linear_fc1, kind), torch.cat([_mine(half, tp) for half in halves]))
    _put(mlp.linear_fc2.weight, state["down_proj.weight"], tp, 1)
    _put(mlp.linear_fc2.bias, state.get("down_proj.bias"))


def _fill_moe(moe, state, tp):
    from megatron.core import parallel_state

    ep, etp = parallel_state.get_expert_model_parallel_group(), parallel_state.get_expert_tensor_parallel_group()
    _put(moe.router.weight, state["gate.weight"])
    _put(moe.router.expert_bias, state.get("gate.e_score_correction_bias"))
    if shared := _under(state, "shared_experts.") or _under(state, "shared_expert."):
        _fill_mlp(moe.shared_experts, shared, tp)
        _put(moe.shared_experts.gate_weight, state.get("shared_expert_gate.weight"))
    gates, ups = _mine(state["experts.gate_up_proj"], ep).chunk(2, 1)
    downs = _mine(state["experts.down_proj"], ep)
    if hasattr(moe.experts, "local_experts"):
        for expert, gate, up, down in zip(moe.experts.local_experts, gates, ups, downs, strict=True):
            _fill_mlp(expert, {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}, etp)
    else:
        _put(moe.experts.weight1.view(-1), torch.cat([_mine(gates, etp, 1), _mine(ups, etp, 1)], 1).mT.flatten())
        _put(moe.experts.weight2.view(-1), _mine(downs, etp, 2).mT.flatten())
