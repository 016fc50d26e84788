import pytest
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

from weightsync.errors import UsageError
from weightsync.job.config import JobConfig
from weightsync.job.policy import prepare

GPT2 = {"vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_folder_or_its_config_gives_the_weights_and_the_tokenizer(tmp_path, name):
    GPT2LMHeadModel(GPT2Config(**GPT2)).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)

    policy = prepare(JobConfig(model=str(tmp_path / name)))

    assert policy.checkpoint == str(tmp_path)
    assert isinstance(policy.tokenizer, ByT5Tokenizer)


def test_random_weights_must_be_asked_for_by_naming_the_config(tmp_path):
    GPT2Config(**GPT2).save_pretrained(tmp_path)

    assert prepare(JobConfig(model=str(tmp_path / "config.json"), task="count")).checkpoint is None
    with pytest.raises(UsageError, match="has no safetensors weights"):
        prepare(JobConfig(model=str(tmp_path), task="count"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"model_type": "gpt2", **GPT2}, "needs a tokenizer.*task: count"),
        ({"model_type": "gpt2", **GPT2, "n_head": 3}, "divisible|multiple"),
        ({"model_type": "vit"}, "not a causal language model"),
        ("/no/such/model", "no model at /no/such/model"),
    ],
)
def test_an_unusable_model_is_explained(model, message):
    with pytest.raises(UsageError, match=message):
        prepare(JobConfig(model=model))
