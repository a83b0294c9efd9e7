import pytest

from tvm_fp8.bench import in_transformers
from tvm_fp8.bench.networks import GENERATORS

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
NETWORK = GENERATORS["cpu"]._replace(
    config=GENERATORS["cpu"].config | SMALL | {"num_hidden_layers": 1, "vocab_size": 99}
)


def test_a_prefill_is_timed_beside_both_wide_types():
    (times,) = in_transformers.time_prefill(NETWORK).values()
    assert list(times) == ["tvm_fp8", "float32", "bfloat16"] and min(times.values()) > 0


def test_a_wrong_model_is_not_timed(monkeypatch):
    monkeypatch.setattr(in_transformers, "quantize_", lambda model: model.lm_head.weight.mul_(2))
    with pytest.raises(RuntimeError, match="gives a wrong result"):
        in_transformers.time_prefill(NETWORK)
