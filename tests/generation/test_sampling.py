"""The sampling kernel, against transformers' own filters and float64."""

import numpy as np
import pytest
import scipy.stats
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tvm_fp8.generation.options import Options
from tvm_fp8.ops.sample import Sample
from tvm_fp8.runtime.kernels import run
from tvm_fp8.runtime.tensors import wrap

SMALL, LARGE = 101, 50257


def sample(logits, device, **options):
    """The rows are one sequence's successive positions."""
    settings = bytearray().join(Options(**options).settings(b"key", nth) for nth in range(len(logits)))
    tensors = {
        "logits": logits.contiguous().to(device),
        "settings": torch.frombuffer(settings, dtype=torch.int32).view(len(logits), -1).to(device),
        "chosen": torch.empty(len(logits), 2, dtype=torch.int32, device=device),
    }
    run(Sample(logits.shape[1]), [len(logits)], {name: wrap(each, name) for name, each in tensors.items()})
    return tensors["chosen"][:, 0].long().cpu(), tensors["chosen"][:, 1].cpu().view(torch.float32)


def probabilities(logits, temperature=1.0, top_k=None, top_p=1.0):
    scores = TemperatureLogitsWarper(temperature)(None, logits.double())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores).softmax(-1)


@pytest.mark.parametrize("vocabulary", [SMALL, LARGE])
def test_greedy_takes_the_first_of_the_likeliest(vocabulary, device):
    logits = (torch.randn(9, vocabulary) * 3).round() - torch.arange(9.0)[:, None] * 50
    logits[1, -1], logits[2, ::2] = 100, -torch.inf
    tokens, logprobs = sample(logits, device)
    assert tokens.tolist() == logits.argmax(-1).tolist()
    torch.testing.assert_close(logprobs.double(), logits.double().log_softmax(-1).amax(-1), rtol=0, atol=2e-5)


SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.4},
    {"temperature": 3.0, "top_k": 7},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 2.0, "top_k": 30, "top_p": 0.8},
    {"temperature": 1.0, "top_k": 10**12},
]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_frequencies_follow_the_distribution(options, device):
    logits, count = torch.randn(1, SMALL) * 2, 40000
    logits[0, 5] = -torch.inf
    tokens, logprobs = sample(logits.expand(count, -1), device, **options)
    expected, seen = probabilities(logits, **options)[0] * count, torch.bincount(tokens, minlength=SMALL)
    assert not seen[expected == 0].any() and seen[expected > 20].all()
    common = expected > 5
    rest = [[float(each[~common].sum())] * bool(expected[~common].sum()) for each in (seen, expected)]
    bins = ([*each[common].tolist(), *more] for each, more in zip((seen, expected), rest, strict=True))
    assert scipy.stats.chisquare(*bins).pvalue > 1e-3
    assert abs(np.corrcoef(tokens[1:], tokens[:-1])[0, 1]) < 0.02
    torch.testing.assert_close(
        logprobs.double(), logits[0].double().log_softmax(-1)[tokens], rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("options", [*SETTINGS[2:5], {"temperature": 1.0}], ids=str)
def test_a_large_vocabulary(options, device):
    """A sample's place in its cumulative distribution is uniform."""
    logits = torch.randn(300, LARGE) * 2 - 8
    tokens, exact = sample(logits, device, **options)[0], probabilities(logits, **options)
    own = exact.gather(1, tokens[:, None])
    places = (exact * (exact > own)).sum(-1) + own[:, 0] * torch.rand(len(own))
    assert own.min() > 0 and scipy.stats.kstest(places, "uniform").pvalue > 1e-3


def test_top_k_keeps_ties_and_the_least_settings_keep_the_likeliest(device):
    logits = torch.full((2000, SMALL), -1.0)
    logits[:, :4] = torch.tensor([0.5, 0.0, -0.0, 0.0])
    assert set(sample(logits, device, temperature=5.0, top_k=2)[0].tolist()) == {0, 1, 2, 3}
    for options in (
        {"temperature": 1e-300},
        {"temperature": 9, "top_k": 1},
        {"temperature": 9, "top_p": 1e-300},
    ):
        assert not sample(logits, device, **options)[0].any()


@pytest.mark.parametrize("options", [{}, SETTINGS[4]], ids=str)
def test_logits_that_are_no_distribution_give_nan(options, device):
    logits = torch.randn(5, SMALL)
    logits[0, 3], logits[1, 7], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    tokens, logprobs = sample(logits, device, **options)
    assert logprobs.isnan().tolist() == [True] * 4 + [False] and 0 <= tokens.min() <= tokens.max() < SMALL
