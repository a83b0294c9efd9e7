import functools
import gc
import os
import shutil
import subprocess

import pytest
import torch
from hypothesis import settings

from tvm_fp8.compat import cuda_compiler
from tvm_fp8.lowering.targets import resolve_target

# Test processes share the cores, where an idle thread that spins takes time from the others.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and "slow" not in item.config.option.markexpr:
        pytest.skip("a long sweep: run it with -m slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def folder_of_this_run(tmp_path_factory):
    """All of xdist's workers share it."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(folder_of_this_run):
    os.environ["TVM_FP8_CACHE_DIR"] = str(folder_of_this_run / "kernels")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def target(device):
    return {"cpu": "llvm", "cuda": "cuda"}[device]


@pytest.fixture
def older_gpu(monkeypatch, tmp_path):
    """Gives the target of an architecture, whose PTX is then assembled for this GPU."""
    here = "".join(map(str, torch.cuda.get_device_capability()))

    @functools.cache
    def through_ptx(source, arch):
        (tmp_path / "kernels.cu").write_text(source)
        gencode = f"-gencode=arch={arch.replace('sm_', 'compute_')},code=sm_{here}"
        command = ["nvcc", "-cubin", "-std=c++17", gencode, f"-I{cuda_compiler.CUTLASS}", "kernels.cu"]
        subprocess.run(command, cwd=tmp_path, check=True)
        return cuda_compiler.Cubin((tmp_path / "kernels.cubin").read_bytes(), "")

    def target(arch):
        if arch is None:
            return resolve_target("cuda")
        if shutil.which("nvcc") is None or int(arch.removeprefix("sm_")) > int(here):
            pytest.skip(f"needs nvcc, and a GPU of {arch} or later")
        monkeypatch.setattr(cuda_compiler, "_with_nvrtc", through_ptx)
        return resolve_target({"kind": "cuda", "arch": arch})

    return target
