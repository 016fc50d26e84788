"""Fetches the one pretrained model that the tests use."""

from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2(*, fetch=False):
    """Its folder. A test only looks in the cache."""
    files = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return snapshot_download(SMOLLM2, **files, local_files_only=not fetch)


if __name__ == "__main__":
    smollm2(fetch=True)
