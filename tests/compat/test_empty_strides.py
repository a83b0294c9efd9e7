import pytest
import torch
import tvm
from tvm import te

from tvm_fp8.compat.empty_strides import with_compact_strides


@pytest.fixture(scope="module")
def copy():
    x = te.placeholder((3, te.var("n")))
    return tvm.compile(te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j])]), "llvm")


def test_stock_tvm_refuses_torchs_empty_tensor(copy):
    with pytest.raises(ValueError, match="strides"):
        copy(torch.empty(3, 0), torch.empty(3, 0))


def test_it_takes_ours(copy):
    empty = with_compact_strides(torch.empty(3, 0))
    copy(empty, empty)
    assert (empty.shape, empty.stride()) == ((3, 0), (0, 1))
