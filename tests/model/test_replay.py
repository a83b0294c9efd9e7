"""Calls on a GPU, which replay a CUDA graph."""

import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from support import python
from tiny_models import tiny
from torch.profiler import ProfilerActivity, profile

import tvm_fp8 as fp8
from tvm_fp8.model import gpu_runner
from tvm_fp8.runtime import cuda

ROWS, WIDTH = 50, 64
pytestmark = pytest.mark.gpu


class Lookups(torch.nn.Module):
    """Exact in any precision. Its sum needs a workspace, and its second index a check in the graph."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.randint(-3, 4, (ROWS, WIDTH)).float())

    def forward(self, ids, x):
        y = self.table(ids) + x
        picked = self.table.weight[ids + x[..., 0].long()]
        return {"sums": y.cumsum(1), "picked": picked, "signs": y > 0, "x": x}


class Positives(torch.nn.Module):
    def forward(self, x):
        return (x[x > 0] * 2).long()


def inputs(batch, length, device="cuda"):
    ids = torch.randint(ROWS - 3, (batch, length), device=device)
    return ids, torch.randint(3, (batch, length, WIDTH), device=device).float()


def compiled(module, examples):
    return fp8.compile_model(module, None, "cuda", example_inputs=examples, progress=False, dtype="float32")


@pytest.fixture(scope="module")
def pair():
    original = Lookups()
    return compiled(original, inputs(2, 5, "cpu")), original.cuda()


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def launches(call):
    """How many graphs, and how many single kernels."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
    names = [event.name for event in profiler.events()]
    return sum("GraphLaunch" in name for name in names), sum("LaunchKernel" in name for name in names)


def test_a_shape_that_comes_again_is_one_replay(pair):
    model, given = pair[0], inputs(3, 17)
    first, *later = (launches(lambda: model(*given)) for _ in range(4))
    assert first[0] == 0 and first[1] > 1
    assert [graphs for graphs, _ in later] == [1, 1, 1] and later[-1] == (1, 0)


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_a_transformer_replays_with_the_same_bits_for_other_tokens_and_padding(architecture):
    model = fp8.compile_model(tiny(architecture, depth=1), target="cuda", progress=False, check=False)
    ids = torch.randint(99, (3, 4, 40), device="cuda")
    masks = torch.arange(40, device="cuda") < torch.randint(1, 41, (3, 4, 1), device="cuda")
    replayed = [[model(*each) for each in zip(ids, masks, strict=True)] for _ in range(2)][-1]
    assert launches(lambda: model(ids[0], masks[0])) == (1, 0)
    for each, mask, dtype, got in zip(
        ids, masks, (torch.int8, torch.int16, torch.int32), replayed, strict=True
    ):
        assert_equal(got, model(each.to(dtype), mask))  # with a new dtype, it runs launch by launch


@pytest.mark.parametrize("large", [False, True])
def test_results_stay_valid_and_inputs_may_be_overwritten(pair, large, monkeypatch):
    model, original = pair
    monkeypatch.setattr(gpu_runner, "LARGE_OUTPUT", 1 if large else 2**40)
    kept = []
    for step, length in enumerate([4, 4, 4, 4, 4, 4, 4, 4, 900, 4, 900, 4, 900, 4, 4]):
        given = inputs(2 + large, length)
        expected = {name: each.clone() for name, each in original(*given).items()}
        got = model.run(*given)
        for each in given:
            each.fill_(1)
        assert_equal(got, expected)
        if step % 3 == 0:
            kept.append((got, expected))
    for got, expected in kept:
        assert_equal(got, expected)


def test_a_large_output_is_not_copied_nor_kept(pair):
    (model, original), given = pair, inputs(1024, 512)
    before = torch.cuda.memory_allocated()
    for _ in range(8):
        got = model(*given)
    assert launches(lambda: model(*given))[0] <= 1
    assert_equal(got, original(*given)["sums"])
    del got
    assert torch.cuda.memory_allocated() == before
    assert all(plan.large for plan in list(model._runner._plans.values())[-1:])


def test_memory_is_flat_over_thousands_of_shapes(pair):
    (model, original), (ids, x) = pair, inputs(40, 60)
    expected = original(ids, x)["sums"]

    def free_after(shapes):
        for batch, length in shapes:
            for _ in range(2):
                got = model(ids[:batch, :length], x[:batch, :length])
            assert torch.equal(got, expected[:batch, :length])
        return sum(block.shape[0] for block in model._runner._arena.blocks.values())

    shapes = [(batch, length) for batch in range(40, 0, -1) for length in range(60, 0, -1)]
    assert free_after(shapes[:100]) == free_after(shapes[100:])
    assert sum(type(each) is gpu_runner.cuda.Graph for each in gc.get_objects()) <= gpu_runner.MOST_SHAPES


def test_threads_with_streams_of_their_own_beside_torch(pair):
    model, original = pair
    busy = torch.randn(1024, 1024, device="cuda")

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if seed else None):
            for length in np.random.default_rng(seed).integers(1, 40, 150).tolist():
                busy @ busy  # so that the inputs are not yet written when the call begins
                given = inputs(5, length)
                assert_equal(model.run(*given), original(*given))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_other_threads_may_synchronize_the_device_while_graphs_are_captured(pair):
    (model, original), done, interval = pair, threading.Event(), sys.getswitchinterval()

    def synchronize(pause):
        while not done.wait(pause):
            torch.cuda.synchronize()

    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(synchronize, pause) for pause in (1e-4, 3e-4, 1e-3)]
        try:
            for length in range(300, 0, -1):
                given = inputs(7, length)
                for _ in range(2):
                    assert torch.equal(model(*given), original(*given)["sums"])
        finally:
            done.set()
    assert [each.result() for each in others] == [None] * 3
    assert sys.getswitchinterval() == interval


def test_a_capture_that_was_spoiled_is_made_again():
    x, attempts, device = torch.ones(4, device="cuda"), [], tvm.cuda()

    def launch():
        attempts.append(None if attempts else ctypes.PyDLL(cuda._RUNTIME).cudaDeviceSynchronize())
        cuda.clear(x.data_ptr(), x.nbytes, tvm_ffi.get_raw_stream(device))

    graph = cuda.Graph(device, launch)
    assert len(attempts) == 2 and x.all()
    graph.replay(0)
    assert not x.any()


@pytest.mark.parametrize(
    "kind",
    [
        lambda each: each.cpu(),
        lambda each: each.cpu().numpy(),
        lambda each: tvm.runtime.tensor(each.cpu().numpy(), tvm.cuda()),
        lambda each: each.to(torch.bfloat16 if each.is_floating_point() else torch.int32),
        lambda each: each.to(torch.float8_e4m3fn if each.is_floating_point() else torch.uint16),
        lambda each: each.transpose(0, 1).contiguous().transpose(0, 1),
    ],
)
def test_every_kind_of_input(pair, kind):
    model, original = pair
    for _ in range(3):
        given = inputs(2, 9)
        got = model(*map(kind, given))
        assert type(got) is type(like := kind(given[0])) and got.device == like.device
        assert_equal(torch.from_dlpack(got).cuda(), original(*given)["sums"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bad_inputs_raise_in_a_replay_too(pair, device):
    model, original = pair
    ids, x = inputs(2, 11, device)
    for _ in range(3):
        for bad in (-1, ROWS, 2**40):
            with pytest.raises(ValueError, match=f"ids holds {bad}, but the model knows only 0 to 49"):
                model(ids.index_fill(1, torch.tensor([10], device=device), bad), x)
        with pytest.raises(IndexError):
            model(ids, x + ROWS)
        with pytest.raises(TypeError, match="ids must hold integers, not float32"):
            model(ids.float(), x)
        with pytest.raises(ValueError, match="an earlier input has"):
            model(ids[:1], x)
        assert_equal(model(ids, x).cuda(), original(ids.cuda(), x.cuda())["sums"])


def test_a_size_that_depends_on_values_runs_launch_by_launch():
    model = compiled(Positives(), torch.randn(7, 3))
    for _ in range(3):
        x = torch.randn(9, 3, device="cuda") * 100
        assert_equal(model(x), Positives()(x).float())
        assert_equal(model(x.cpu()), Positives()(x).float().cpu())
        assert_equal(model.run(x)["output"], Positives()(x))
    assert launches(lambda: model(x))[0] == 0


def test_replay_needs_no_torch(pair, tmp_path):
    model, original = pair
    ids, x = inputs(2, 6)
    model.save(tmp_path / "model")
    np.savez(tmp_path / "data", ids=ids.cpu(), x=x.cpu(), sums=original(ids, x)["sums"].cpu())
    code = """
import sys, numpy as np, tvm, tvm_fp8
model, data = tvm_fp8.load_model(sys.argv[1]), np.load(sys.argv[2])
for _ in range(3):
    assert (model(data["ids"], data["x"]) == data["sums"]).all()
    assert (model(tvm.runtime.tensor(data["ids"], tvm.cuda()), data["x"]).numpy() == data["sums"]).all()
"""
    result = python(code, tmp_path / "model", tmp_path / "data.npz", without=["torch"])
    assert result.returncode == 0, result.stderr
