import numpy as np
import pytest

from ray_reshard.core.errors import LayoutError, ReshardError
from tests.support.models import llama
from tests.support.tensors import assert_same_bits


def test_layers_that_transformers_would_drop_need_a_reason_in_the_config(bench):
    tensors, config = llama()
    config = config | {"model_type": "acme", "num_hidden_layers": 1}
    with pytest.raises(LayoutError, match="num_hidden_layers 1"):
        bench.convert(bench.source(tensors, config), to="hf")
    source = bench.source(tensors, config | {"num_nextn_predict_layers": 1})
    assert_same_bits(bench.whole(source, to="hf"), tensors)


def test_added_tokens_are_not_trimmed_to_the_base_models_config(bench):
    tensors, config = llama()
    names = ("model.embed_tokens.weight", "lm_head.weight")
    padded = {name: np.pad(tensors[name], [(0, 1), (0, 0)]) for name in names}
    assert_same_bits(bench.whole(bench.source(tensors | padded, config), to="hf"), tensors)
    padded["lm_head.weight"][-1] = 1
    with pytest.raises(ReshardError, match=r"lm_head.*added tokens"):
        bench.convert(bench.source(tensors | padded, config), to="hf")
