"""What a model expects of its checkpoint, against what transformers saves."""

import pytest

from tests.weightsync.weights.reference import ARCHITECTURES, saved, tiny
from weightsync.weights.hf.meta import model_of, tied_shards


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_tied_tensor_comes_first_under_the_name_that_is_saved(tmp_path, architecture):
    weights = saved(tiny(architecture, tie_word_embeddings=True), tmp_path)
    expected = {first.name: first.shape for first, *_ in tied_shards(model_of(tmp_path))}
    assert expected == {name: tensor.shape for name, tensor in weights.items()}
