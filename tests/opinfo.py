"""PyTorch's own operator samples, through the importer. `python tests/opinfo.py [NAME ...]` counts them."""

import collections
import contextlib
import os
import pickle
import random
import re
import sys
import warnings
from typing import NamedTuple

import numpy as np
import torch
import tvm
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from tvm import ir, relax

from tvm_fp8.importers.agreement import resized, sizes_of
from tvm_fp8.importers.torch.export import convert, trace
from tvm_fp8.importers.torch.original import MainOutput, Source
from tvm_fp8.importers.torch.walk import modules_of
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import device_of, resolve_target
from tvm_fp8.relax.lower import lower

OPERATORS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
DTYPES = (torch.float32, torch.int64)
RIGHT, REFUSED = "right", "refused"  # any other verdict is a failure

# What inference does not use. The other operators make up the share that must import.
_NOT_INFERENCE = re.compile(
    r"""(fft|linalg|special|signal|masked|sparse|torch|jiterator|_segment|histo?[cg]|bincount|hash_tensor).*
    |(cholesky|lu|qr|svd|pca|ormqr|geqrf|pinverse|triangular_solve|logdet|matrix_exp|norm\.nuc).*
    |(i?stft|i0|igammac?|[dl]i?gamma|polygamma.*|mvlgamma.*|erfinv|nextafter|frexp|gcd|lcm)
    |(.*complex|polar|imag|view_as_real|cdouble|cfloat|chalf|to_sparse|resize_.*|_unsafe_masked_index.*)
    |(.*_loss.*|.*cross_entropy.*|.*kl_div|.*backward.*|.*\.grad|.*fractional.*|.*dropout.*|.*rrelu)
    |(cauchy|exponential|geometric|log_normal|normal(\..*)?|uniform|rand.*|multinomial|bernoulli)
    |(item|equal|allclose|broadcast_shapes|corrcoef|cov|(nan)?quantile|unique.*|mode|combinations)
    |(_batch_norm_with_update|.*triton.*)""",
    re.VERBOSE,
)
_USED_ANYWAY = re.compile(
    r"masked_(fill|scatter|select)|linalg\.(vector_norm|cross|vecdot|diagonal|multi_dot)"
)
_UNINITIALIZED = re.compile(r"(new_)?empty.*")
# Which of several equal values these pick is left open, so only the values are compared.
_PICKS_ANY = ("sort", "topk", "kthvalue", "median")
_BATCH = 16


def is_for_inference(name):
    return bool(_USED_ANYWAY.fullmatch(name)) or not _NOT_INFERENCE.fullmatch(name)


class Sample(torch.nn.Module):
    """One call, whose tensors are all inputs."""

    def __init__(self, name, sample):
        super().__init__()
        self.name, self.summary = name, sample.summary()
        kwargs = sample.kwargs | ({"stable": True} if name == "argsort" else {})
        self.leaves, self.spec = pytree.tree_flatten((sample.input, sample.args, kwargs))
        self.leaves = [each.detach().clone() if torch.is_tensor(each) else each for each in self.leaves]

    def __deepcopy__(self, _):
        return self

    @property
    def tensors(self):
        return list(filter(torch.is_tensor, self.leaves))

    def forward(self, *tensors):
        tensors = iter(tensors)
        leaves = [next(tensors) if torch.is_tensor(each) else each for each in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        result = OPERATORS[self.name].op(first, *args, **kwargs)
        results = list(filter(torch.is_tensor, pytree.tree_leaves(result)))
        if self.name in _PICKS_ANY and len(results) == 2 and first.ndim:
            dim = kwargs.get("dim", (*args[self.name in ("topk", "kthvalue") :], -1)[0])
            results[1] = first.gather(
                dim, results[1].unsqueeze(dim) if results[1].ndim < first.ndim else results[1]
            )
        return results


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = torch.nn.ModuleList(samples)

    def forward(self, **inputs):
        return {
            f"s{nth}": sample(*(inputs[f"s{nth}_{k}"] for k in range(len(sample.tensors))))
            for nth, sample in enumerate(self.samples)
        }


def samples_of(name, dtype):
    """Those with dense inputs, from which torch itself computes tensors."""
    op, found = OPERATORS[name], []
    torch.manual_seed(0)
    for each in op.sample_inputs("cpu", dtype, set_seed=False) if op.supports_dtype(dtype, "cpu") else ():
        with contextlib.suppress(Exception):
            sample = Sample(name, each)
            if sample(*(tensor.contiguous().clone() for tensor in sample.tensors)):
                found.append(sample)
    return found


class Verdict(NamedTuple):
    kind: str
    reason: str  # for a sample that is right, the operators that it was converted from


def _drop(traced, nth):
    """Takes a sample out of the trace, which is cheaper than tracing the others again."""
    graph, kept = traced.exported.graph, [not name.startswith(f"s{nth}.") for name in traced.outputs]
    output = graph.output_node()
    output.args = (tuple(each for each, keep in zip(output.args[0], kept, strict=True) if keep),)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and (f"samples.{nth}", "Sample") in modules_of(node):
            graph.erase_node(node)
    return traced._replace(outputs=[name for name, keep in zip(traced.outputs, kept, strict=True) if keep])


def import_batch(samples, is_free=False):
    """The imported samples, and the verdicts of those that were left out."""
    examples = {
        f"s{n}_{k}": each for n, sample in enumerate(samples) for k, each in enumerate(sample.tensors)
    }
    source = Source(Batch(samples), examples, axes={} if is_free else dict.fromkeys(examples, ()))
    module, verdicts = MainOutput(source), {}
    traced = trace(source, module, tuple(each.contiguous().clone() for each in examples.values()))
    while traced.outputs:
        try:
            return convert(source, module, traced), verdicts
        except (NotImplementedError, RuntimeError) as error:
            if not (named := re.search(r"samples\.(\d+)", str(error))) or int(named[1]) in verdicts:
                raise
            kind = REFUSED if isinstance(error, NotImplementedError) else "internal error"
            verdicts[int(named[1])], traced = Verdict(kind, str(error)), _drop(traced, int(named[1]))
    return None, verdicts


def built(imported, target):
    mod = ir.IRModule({"main": imported.module["main"].without_attr("params")})
    return build(lower(mod, target)[0], target)


def _cases(imported):
    """The example, and for free sizes, each that is nearby and that the model takes."""
    signature, examples = imported.signature, imported.original.examples()
    yield examples
    sizes = sizes_of(signature, examples)
    for other in (dict.fromkeys(sizes, 1), {name: size + 1 for name, size in sizes.items()}) if sizes else ():
        inputs = resized(signature, examples, other)
        try:
            signature.checked_inputs(inputs), imported.original.outputs(inputs)
        except Exception:
            continue
        yield inputs


def _mismatch(name, got, expected):
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
    if _UNINITIALIZED.fullmatch(name):
        return ""
    is_float, is_narrow = "float" in got.dtype.name, got.itemsize == 2
    if is_float:
        got, expected = got.astype(float), expected.astype(float)
    # A float32 sum is off by a few roundings of its terms, which may be as large as the largest result.
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1) if is_float else 0
    rtol = 2**-7 if is_narrow else 1e-4
    is_close = (
        np.isclose(got, expected, rtol, 1e-5 * min(largest, 1e3), True) if is_float else got == expected
    )
    return "" if is_close.all() else f"{got[~is_close][:4]}, not {expected[~is_close][:4]}"


def _judge_together(samples, target, is_free):
    try:
        imported, verdicts = import_batch(samples, is_free)
    except (ValueError, NotImplementedError) as error:
        if len(samples) > 1 or not (isinstance(error, NotImplementedError) or "cannot trace" in str(error)):
            raise
        return [Verdict(REFUSED, str(error))]
    if imported is not None:
        signature, device = imported.signature, device_of(target)
        main = relax.VirtualMachine(built(imported, target), device)["main"]
        weights = [each.load(device) for each in imported.module["main"].attrs["params"]]
        for inputs in _cases(imported):
            arrays = (tvm.runtime.tensor(each, device) for each in signature.checked_inputs(inputs))
            returned, expected = main(*arrays, *weights), imported.original.outputs(inputs)
            try:
                outputs = signature.named_outputs(returned)
            except ValueError as error:
                if len(samples) > 1 or not re.match("no element is selected|a power overflows", str(error)):
                    raise
                return [Verdict(REFUSED, str(error))]
            for name, got in outputs.items():
                nth = int(name[1:].partition(".")[0])
                if problem := _mismatch(samples[nth].name, got.numpy(), expected[name]):
                    verdicts[nth] = Verdict("wrong", problem)
    used = collections.defaultdict(set)
    for node in imported.original.values if imported else ():
        used[dict(enumerate(modules_of(node))).get(1, ("",))[0]].add(str(node.target))
    rights = (Verdict(RIGHT, " ".join(sorted(used[f"samples.{nth}"]))) for nth in range(len(samples)))
    return [verdicts.get(nth, right) for nth, right in enumerate(rights)]


def _in_a_child(function):
    """Its result, or the verdict on its death."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        with os.fdopen(writer, "wb") as pipe:
            pickle.dump(function(), pipe)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        result = pipe.read()
    status = os.waitpid(child, 0)[1]
    return Verdict("crash", f"status {status}") if status else pickle.loads(result)


def judge(samples, target="llvm", is_free=False):
    """A verdict for each sample. They share a trace and a library, in halves if that fails."""
    if len(samples) <= (1 if is_free else _BATCH):
        try:
            with warnings.catch_warnings(action="ignore"):
                return _judge_together(samples, resolve_target(target), is_free) if samples else []
        except Exception as error:
            if len(samples) == 1:
                return [Verdict("internal error", f"{type(error).__name__}: {str(error)[:400]}")]
    return [each for half in _halves(samples) for each in judge(half, target, is_free)]


def judge_apart(samples, is_free=False):
    """The same in another process, whose death is a verdict too."""
    verdicts = _in_a_child(lambda: judge(samples, is_free=is_free))
    if not isinstance(verdicts, Verdict):
        return verdicts
    if len(samples) == 1:
        return [verdicts]
    return [each for half in _halves(samples) for each in judge_apart(half, is_free)]


def _halves(samples):
    return samples[: len(samples) // 2], samples[len(samples) // 2 :]


def failures(samples, verdicts):
    return [
        f"{sample.name}: {verdict.kind}: {verdict.reason} ON {sample.summary}"
        for sample, verdict in zip(samples, verdicts, strict=True)
        if verdict.kind not in (RIGHT, REFUSED)
    ]


def seeded_part(count, seed):
    """One sample from each of so many operators that inference uses."""
    chooser, samples = random.Random(seed), []
    for name in chooser.sample(sorted(filter(is_for_inference, OPERATORS)), count):
        found = samples_of(name, chooser.choice(DTYPES)) or samples_of(name, torch.float32)
        samples += chooser.sample(found, min(len(found), 1))
    return samples


def sweep(names):
    """Counts the verdicts, by dtype and by whether inference uses the operator.

    Also gives the failures, and the operators whose converters were seen to be right.
    """
    counts, failed, tested = collections.defaultdict(collections.Counter), [], set()
    judge(samples_of("add", torch.float32)[:2])  # the children inherit what torch and TVM load on first use
    for name in names:
        for dtype in DTYPES:
            samples = samples_of(name, dtype)
            verdicts = judge_apart(samples)
            counts[is_for_inference(name), dtype].update(each.kind for each in verdicts)
            failed += failures(samples, verdicts)
            tested.update(*(each.reason.split() for each in verdicts if each.kind == RIGHT))
    return counts, failed, tested


if __name__ == "__main__":
    counts, failed, _ = sweep(sys.argv[1:] or OPERATORS)
    print(*failed, sep="\n")
    for (is_used, dtype), count in counts.items():
        print("inference" if is_used else "others", dtype, dict(count))
