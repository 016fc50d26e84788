"""A bf16 trainer feeds an engine that loads block-FP8 checkpoints.

vLLM's FP8 kernels need a GPU or AMX, so the tests register one in torch. The layers and their loaders are vLLM's own.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from tests.vllm.engines import Checkpoints, make_model


class TorchKernel(Fp8BlockScaledMMLinearKernel):
    """Like those for GPUs, it keeps the scales in another layout than the checkpoint's."""

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def process_weights_after_loading(self, layer):
        replace_parameter(layer, "weight_scale_inv", layer.weight_scale_inv.T.contiguous().roll(1, 1))

    def apply_block_scaled_mm(self, A, B, As, Bs):
        scales = Bs.roll(-1, 1).T.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return A.float() @ (B.float() * scales[: B.shape[0], : B.shape[1]]).T


register_linear_kernel(TorchKernel, PlatformEnum.CPU, "fp8_block")


def quantise(weight):
    rows, columns = weight.shape
    blocks = weight.float().view(rows // 128, 128, columns // 128, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
    return (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(rows, columns), scale[:, 0, :, 0].contiguous()


class Quantised(Checkpoints):
    def __init__(self, model, folder, kept):
        self.kept = kept
        super().__init__(model, folder)

    def save(self, model):
        super().save(model)
        tensors = load_file(self.folder / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            if name.removesuffix(".weight") not in self.kept:
                tensors[name], tensors[f"{name}_scale_inv"] = quantise(tensors[name])
        save_file(tensors, self.folder / "model.safetensors")
        config = json.loads((self.folder / "config.json").read_text())
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": self.kept,
        }
        (self.folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("kept", [[], ["model.layers.1.mlp.down_proj"]], ids=["all", "some"])
def test_a_bf16_trainer_feeds_an_fp8_engine(kept, tmp_path, store):
    model = make_model("llama", 0, hidden_size=256, num_attention_heads=2, intermediate_size=384)
    report = Quantised(model, tmp_path, kept).check(store)
    assert report.nbytes < 0.6 * sum(each.nbytes for each in model.parameters())
