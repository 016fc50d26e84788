"""Fetches the one pretrained model that the tests use."""

from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2():
    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])


if __name__ == "__main__":
    smollm2()
