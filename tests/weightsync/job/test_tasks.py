from random import Random

import pytest
from transformers import ByT5Tokenizer

from weightsync.job.tasks import Count, Sums


@pytest.mark.parametrize(
    ("reply", "reward"),
    [(" {}\n", 1), ("{}\nIf", 1), (" {}", 0), (" {}0\n", 0), (" 9{}\n", 0), (" {}, so", 0), ("\n{}\n", 0), ("", 0)],
)
def test_sums_wants_the_sum_and_then_a_new_line(reply, reward):
    tokenizer = ByT5Tokenizer()
    problem = Sums(tokenizer).draw(Random(0))
    _, left, _, right, _ = tokenizer.decode(problem.prompt, skip_special_tokens=True).split()

    assert problem.reward(tokenizer.encode(reply.format(int(left) + int(right)), add_special_tokens=False)) == reward


@pytest.mark.parametrize(("offsets", "reward"), [([1, 2, 3, 4], 1), ([0, 1, 2, 2], 0.5), ([0, 0, 0, 0], 0)])
def test_count_scores_each_token_against_the_one_before(offsets, reward):
    problem = Count(vocab_size=3).draw(Random(0))
    assert problem.reward([(problem.prompt[0] + offset) % 3 for offset in offsets]) == reward
