import platform

import pytest
from support import python

LOADING = """
import numpy as np, psutil, tvm
from tvm_fp8.relax.weights import Weight, all_loaded

np.ones(2**24, np.uint8)  # once this is freed, glibc takes all smaller blocks from its heap
freed = [np.ones(2**22, np.uint8) for _ in range(100)]
last = freed.pop()
del freed
before = psutil.Process().memory_info().rss
all_loaded({"weight": Weight.of(last)}, tvm.cpu())
print((before - psutil.Process().memory_info().rss) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_loading_weights_returns_the_memory_that_was_freed():
    assert int(python(LOADING).stdout) > 300
