import pytest

from tvm_fp8.bench import generation_sides as sides
from tvm_fp8.bench.networks import GENERATORS
from tvm_fp8.bench.torch_decoder import Case
from tvm_fp8.quantization.recipe import Recipe

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}


def test_a_side_is_checked_and_then_timed_through_generate(monkeypatch):
    network = GENERATORS["cpu"]
    network = network._replace(config=network.config | SMALL | {"num_hidden_layers": 1, "vocab_size": 99})
    monkeypatch.setattr(sides, "_held", {})
    assert sides.prepare_ours(network, Recipe(), "cpu") == pytest.approx(1, abs=0.2)
    clock, generate = [0], sides._held["generate"]

    def a_millisecond_for_each_token(prompts, count):
        clock[0] += 1 + len(generate(prompts, count)[0].tokens) / 1000

    sides._held["generate"] = a_millisecond_for_each_token
    monkeypatch.setattr(sides.time, "perf_counter", lambda: clock[0])
    assert sides.milliseconds(Case(1, 1, 64), 1) == pytest.approx(1)
