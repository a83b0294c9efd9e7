"""PyTorch's own operator samples: each is right or refused."""

import collections

import pytest
import torch
from support import HOPPER

from tvm_fp8.importers.torch.converters import CONVERTERS
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.lowering.targets import resolve_target

# One for each kind of kernel that the converters lead to.
KINDS = (
    "sort", "cumsum", "cumprod", "scatter_reduce.amax", "index_put", "gather", "argmax", "prod", "var_mean",
    "remainder", "pow", "log1p", "atan2", "masked_select", "bucketize", "log_softmax", "native_layer_norm",
    "nn.functional.avg_pool2d", "nn.functional.adaptive_max_pool2d", "nn.functional.conv_transpose1d",
)  # fmt: skip


@pytest.fixture(scope="module")
def opinfo():
    """torch takes seconds to list its samples, so that waits for a test that needs them."""
    return pytest.importorskip("opinfo", reason="torch's samples need expecttest")


def one_of_each_kind(opinfo):
    def size(sample):
        return min(each.numel() for each in sample.tensors) > 0 and sample.tensors[0].numel()

    return [max(opinfo.samples_of(name, torch.float32), key=size) for name in KINDS]


def assert_none_wrong(opinfo, samples, **options):
    verdicts = opinfo.judge(samples, **options)
    assert not opinfo.failures(samples, verdicts)
    assert sum(each.kind == opinfo.RIGHT for each in verdicts) > 0.75 * len(
        samples
    )  # the sweep has the share


def test_a_seeded_part(opinfo, target):
    assert_none_wrong(opinfo, opinfo.seeded_part(96 if target == "llvm" else 32, seed=0), target=target)


def test_a_seeded_part_with_free_sizes(opinfo):
    assert_none_wrong(opinfo, opinfo.seeded_part(10, seed=1), is_free=True)


@pytest.mark.gpu
def test_each_kind_of_kernel_on_a_gpu(opinfo):
    assert_none_wrong(opinfo, one_of_each_kind(opinfo), target="cuda")


def test_each_kind_of_kernel_passes_the_cuda_compiler(opinfo):
    imported, left_out = opinfo.import_batch(one_of_each_kind(opinfo))
    assert not left_out
    (source,) = cuda_sources(opinfo.built(imported, resolve_target(HOPPER)).mod)
    assert source.count("__global__") >= len(KINDS)


@pytest.mark.slow
def test_every_sample(opinfo):
    counts, failed, tested = opinfo.sweep(opinfo.OPERATORS)
    print(dict(counts))
    assert not failed
    used = sum((count for (is_used, _), count in counts.items() if is_used), collections.Counter())
    assert used[opinfo.RIGHT] >= 0.9 * used.total()
    assert set(CONVERTERS) - tested <= set(opinfo.WITHOUT_SAMPLES)
