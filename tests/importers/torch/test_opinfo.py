"""PyTorch's own operator samples: each is right or refused."""

import collections
import operator

import pytest
import torch
from support import HOPPER

import tvm_fp8 as fp8
from tvm_fp8.importers.torch.converters import CONVERTERS
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.lowering.targets import resolve_target

# One for each kind of kernel that the converters lead to.
KINDS = (
    "sort", "cumsum", "cumprod", "scatter_reduce.amax", "index_put", "gather", "argmax", "prod", "var_mean",
    "remainder", "pow", "log1p", "atan2", "masked_select", "bucketize", "log_softmax", "native_layer_norm",
    "nn.functional.avg_pool2d", "nn.functional.adaptive_max_pool2d", "nn.functional.conv_transpose1d",
)  # fmt: skip

X, N = "a float matrix", "a small, positive int64 matrix"
# The arguments of a call, for each converter that no sample reaches.
WITHOUT_SAMPLES = {
    **{
        f"aten.__{side}shift__.{kind}": (N, by)
        for side in "lr"
        for kind, by in (("Scalar", 2), ("Tensor", N))
    },
    **{f"aten.bitwise_{side}_shift.Tensor_Scalar": (N, 2) for side in ("left", "right")},
    **{
        f"aten.bitwise_{name}.Scalar_Tensor": (-77, N)
        for name in ("and", "or", "xor", "left_shift", "right_shift")
    },
    **{f"aten.bitwise_{name}.Scalar": (N, 6) for name in ("or", "xor")},
    **{f"aten.{name}_window.default": (7,) for name in ("bartlett", "blackman", "hamming", "hann")},
    **{f"aten.{name}_window.periodic": (7, False) for name in ("bartlett", "blackman", "hamming", "hann")},
    "aten.hamming_window.periodic_alpha": (7, False, 0.5),
    "aten.hamming_window.periodic_alpha_beta": (7, True, 0.5, 0.25),
    "aten._assert_async.default": (lambda x, n: n.min(),),
    "aten._local_scalar_dense.default": (lambda x, n: x[0, 0],),
    "aten._upsample_bicubic2d_aa.default": (lambda x, n: x[None, None, :3], [2, 7], False),
    "aten.any.default": (X,),
    "aten.bucketize.Scalar": (0.5, lambda x, n: x[0].sort()[0]),
    "aten.div.Scalar_mode": (N, -2, {"rounding_mode": "floor"}),
    "aten.fill.Tensor": (X, lambda x, n: n[0, 0]),
    "aten.lift_fresh_copy.default": (X,),
    "aten.remainder.Scalar_Tensor": (-7, N),
    "aten.scatter.value_reduce": (X, 1, N, 2.5, {"reduce": "multiply"}),
    "prims.convert_element_type.default": (X, torch.int32),
    "prims.iota.default": (
        4,
        {"start": 3, "step": -2, "dtype": torch.int64, "device": "cpu", "requires_grad": False},
    ),
}


class EveryCall(torch.nn.Module):
    def forward(self, x, n):
        results = {}
        for name, given in WITHOUT_SAMPLES.items():
            args = [
                x if each is X else n if each is N else each(x, n) if callable(each) else each
                for each in given
            ]
            options = args.pop() if isinstance(args[-1], dict) else {}
            result = operator.attrgetter(name)(torch.ops)(*args, **options)
            results[name] = result if torch.is_tensor(result) else x * (result if result is not None else 1)
        return results


def test_the_converters_that_no_sample_reaches():
    assert WITHOUT_SAMPLES.keys() <= CONVERTERS.keys()
    x, n = torch.randn(3, 5), torch.randint(1, 5, (3, 5))
    model = fp8.compile_model(EveryCall(), None, "llvm", example_inputs=(x, n), progress=False, check=False)
    torch.testing.assert_close(model.run(x, n), EveryCall()(x, n))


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
    sources = cuda_sources(opinfo.built(imported, resolve_target(HOPPER)).mod)
    assert "".join(sources).count("__global__") >= len(KINDS)


@pytest.mark.slow
def test_every_sample(opinfo):
    counts, failed, tested = opinfo.sweep(opinfo.OPERATORS)
    print(dict(counts))
    assert not failed
    used = sum((count for (is_used, _), count in counts.items() if is_used), collections.Counter())
    assert used[opinfo.RIGHT] >= 0.9 * used.total()
    # torch has no samples of our own operators for experts, which tests/model/test_experts.py covers.
    of_torch = {name for name in CONVERTERS if not name.startswith("tvm_fp8_import.")}
    assert of_torch - tested <= WITHOUT_SAMPLES.keys()
