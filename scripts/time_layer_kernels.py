"""Times the kernels of a compiled BERT, ViT or Llama layer on a GPU, and prints the manual's two tables."""

from collections.abc import Callable

import torch
from torch.nn import functional as F

from tvm_fp8.bench.gpu import race
from tvm_fp8.numerics.formats import E4M3
from tvm_fp8.numerics.scaling import Encoding
from tvm_fp8.ops import GraphOperator, Linear, Quantize, Rotary
from tvm_fp8.runtime.kernels import compiled
from tvm_fp8.runtime.tensors import Device
from tvm_fp8.schedules.attention.problem import View
from tvm_fp8.schedules.core.formula import Draft, Source
from tvm_fp8.schedules.core.records import UNTUNED

Tensors = dict[str, torch.Tensor]
ROW, BF16 = Encoding(E4M3, "row"), "bfloat16"
OPERAND_BYTES = 200_000_000  # which overflow L2


def quantize(kind: str, k: int) -> Quantize:
    draft, x = Draft(), Source("x", BF16, 2 * k if kind == "SiLU gate" else k)
    value = draft.load(x)
    if kind == "GELU":
        draft.activate("gelu", value)
    elif kind == "SiLU gate":
        draft.do("multiply", draft.activate("silu", value), draft.load(x, k))
    elif kind == "RMS norm":
        weight = draft.load(Source("weight", BF16, k, is_shared=True))
        draft.do("multiply", draft.normalize(value, 1e-5, centres=False), weight)
    elif kind.startswith("Layer norm"):
        weight, bias = (draft.load(Source(name, "float32", k, is_shared=True)) for name in ("weight", "bias"))
        scaled = draft.do("multiply", draft.normalize(value, 1e-5, centres=True), weight)
        draft.do("add", scaled, bias, dtype=BF16 if "kept" in kind else "float32")
    return Quantize(
        k, draft.steps[-1].dtype, ROW, draft.formula() if draft.steps[1:] else None, "kept" in kind
    )


def linear(n: int, k: int, has_residual: bool = False) -> Linear:
    draft = Draft()
    draft.do("add", draft.do("product", dtype=BF16), draft.load(Source("residual", BF16, n)), dtype=BF16)
    return Linear(n, k, ROW, ROW, BF16, BF16, epilogue=draft.formula() if has_residual else None)


def rotary(t: Tensors) -> torch.Tensor:
    x = t["x"][:, :40]
    return x * t["cos"][:, None] + torch.cat([-x[..., 64:], x[..., :64]], -1) * t["sin"][:, None]


def layer_norm(t: Tensors) -> torch.Tensor:
    return F.layer_norm(t["x"], [768], t["weight"][0], t["bias"][0])


def product(t: Tensors) -> torch.Tensor:
    x, w = (t[name] * t.get(f"{name}_scale", 1) for name in "xw")
    return x @ w.T + t.get("bias", 0) + t.get("residual", 0)


# Each has its name, its operator, its rows, and what it computes.
ROWS: list[tuple[str, GraphOperator, int, Callable[[Tensors], torch.Tensor]]] = [
    *(
        (kind, quantize(kind, k), m, reference)
        for kind, k, m, reference in (
            ("Quantize alone", 768, 16384, lambda t: t["x"]),
            ("Layer norm", 768, 16384, layer_norm),
            ("Layer norm, kept in bfloat16 too", 768, 16384, layer_norm),
            ("GELU", 3072, 16384, lambda t: F.gelu(t["x"])),
            ("RMS norm", 4096, 2048, lambda t: F.rms_norm(t["x"], [4096], t["weight"][0], 1e-5)),
            ("SiLU gate", 14336, 2048, lambda t: F.silu(t["x"][:, :14336]) * t["x"][:, 14336:]),
        )
    ),
    (
        "Rotary embedding, with no quantize",
        Rotary(40, 128, 128, BF16, "float32", BF16, View(0, 48)),
        2048,
        rotary,
    ),
]
ENCODER = (2304, 768), (768, 768), (3072, 768), (768, 3072)
PRODUCTS = [
    *((m, linear(n, k)) for m in (16384, 12608, 128) for n, k in ENCODER),
    *((2048, linear(4096, k)) for k in (4096, 14336)),
    (12544, Linear(768, 768, BF16, BF16, None, BF16)),
    (2048, Linear(128256, 4096, BF16, BF16, None, "float32")),
]


def draw(op: GraphOperator, m: int) -> list[Tensors]:
    def one() -> Tensors:
        return {
            name: torch.randn(shape, device="cuda").to(getattr(torch, dtype))
            for name, (shape, dtype) in op.operands(*[m] * len(op.sizes)).items()
        }

    first = one()
    return [first, *(one() for _ in range(min(47, OPERAND_BYTES // size_of(first))))]


def size_of(tensors: Tensors) -> int:
    return sum(each.nbytes for each in tensors.values())


def checked(
    op: GraphOperator, sets: list[Tensors], reference: Callable[[Tensors], torch.Tensor]
) -> Callable[[int], None]:
    kernel, names = compiled(op, Device("cuda"), UNTUNED), list(op.unit_operands)
    kernel(*map(sets[0].get, names))
    wide = {name: sets[0][name].float() for name in names}
    got, step = (wide["out"], 2**-7) if "out" in wide else (wide["data"] * wide["data_scale"], 2**-3.8)
    expected = reference(wide)
    if not ((got - expected).abs() <= step * expected.abs() + 2**-6 * expected.abs().mean(-1, True)).all():
        raise RuntimeError(f"{op} gives a wrong result")
    return lambda nth: kernel(*map(sets[nth].get, names))


def time_rows(op: GraphOperator, m: int, reference: Callable[[Tensors], torch.Tensor]) -> list[str]:
    sets = draw(op, m)
    size = size_of(sets[0]) - (m * 8 * 128 * 2 if isinstance(op, Rotary) else 0)  # which leaves v unread
    pairs = torch.empty(len(sets), 2, size // 2, dtype=torch.uint8, device="cuda").random_()
    calls = {"ours": checked(op, sets, reference), "copy": lambda nth: pairs[nth, 0].copy_(pairs[nth, 1])}
    times = race(calls, len(sets))
    width = op.k if isinstance(op, Quantize) else 40 * 128
    return [
        f"{m} x {width}",
        f"{times['ours']:.1f}",
        f"{size / times['ours'] / 1e6:.2f}",
        f"{times['copy']:.1f}",
    ]


def time_product(m: int, op: Linear) -> list[str]:
    with_residual = linear(op.n, op.k, has_residual=True) if op.encodings and op.n <= op.k else None
    sets, one = draw(with_residual or op, m), torch.ones((), device="cuda")

    def peer(nth: int) -> torch.Tensor:
        x, w, out = (sets[nth][name] for name in ("x", "w", "out"))
        if op.encodings:
            return torch._scaled_mm(x, w.T, one, one, sets[nth]["bias"], out_dtype=out.dtype)
        return torch.mm(x, w.T, out_dtype=out.dtype)

    calls = {"ours": checked(op, sets, product), "peer": peer}
    if with_residual:
        calls["residual"] = checked(with_residual, sets, product)
    times = race(calls, len(sets))
    cells = (f"{times[name]:.1f}" if name in times else "" for name in ("ours", "residual", "peer"))
    return [f"{m} x {op.n} x {op.k}{'' if op.encodings else ', in bfloat16'}", *cells]


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    show("Kernel", "Rows x K", "**Ours**", "TB/s", "A copy")
    for title, *case in ROWS:
        show(title, *time_rows(*case))
    show("M x N x K", "**Ours**", "With a residual", "cuBLASLt")
    for each in PRODUCTS:
        show(*time_product(*each))
