"""A GRPO run that needs no download: a random Llama, a tokenizer of a few words, and a reward that varies."""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(61))]
SETTINGS = {
    "max_steps": 2,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 4,
    "num_generations": 2,
    "max_completion_length": 4,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for message in messages %}<s> {{ message.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}<s> {% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, max_position_embeddings=64, **sizes))


def prompts():
    return Dataset.from_dict({"prompt": [f"w{number} w{number + 1}" for number in range(16)]})


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]
