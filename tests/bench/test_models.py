import numpy as np
import pytest
from emulation import emulated

from tvm_fp8.bench import model_sides
from tvm_fp8.bench.models import check
from tvm_fp8.bench.networks import NETWORKS

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("name", "config"), [("bert-base", SMALL), ("distilgpt2", {"n_embd": 64, "n_head": 2, "n_layer": 1})]
)
def test_the_benchmarks_emulation_is_the_recipe(name, config):
    network = NETWORKS[name]._replace(config=config)
    samples = model_sides.prepare_peers(network, (2, 32), "cpu")
    model = model_sides.seeded(network, "cpu")
    expected = emulated(model, "rowwise")(**model_sides._inputs(model, (2, 32)))[0].flatten(0, 1).numpy()
    cost = np.linalg.norm(expected - samples["eager"])
    assert np.linalg.norm(expected - samples["emulation"]) < 0.1 * cost


def test_a_wrong_result_is_not_timed():
    eager, noise, other = np.random.default_rng(0).standard_normal((3, 64, 100))
    samples = {"eager": eager, "emulation": eager + noise / 20}
    assert check("ours", samples | {"ours": eager + other / 20}) == pytest.approx(1, abs=0.05)
    one_row = np.arange(64)[:, None] == 5
    for wrong in (other / 10, np.where(one_row, other / 5, 0), np.where(one_row, np.nan, 0)):
        with pytest.raises(RuntimeError, match="ours gives a wrong result"):
            check("ours", samples | {"ours": eager + wrong})
