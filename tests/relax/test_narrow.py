"""16-bit activations: what is rounded, which type a model gets, and the kernels that a GPU runs."""

import dataclasses

import pytest
import torch
import transformers
import tvm
from support import HOPPER

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.model.importing import Data, import_program
from tvm_fp8.model.model import Model
from tvm_fp8.ops import Linear
from tvm_fp8.relax import graph
from tvm_fp8.relax.operators import QUANTIZE
from tvm_fp8.schedules.core.records import Records
from tvm_fp8.torch.precision import precision_of
from tvm_fp8.tuning.tune import _wanted


class Residual(torch.nn.Module):
    """Its stream is `gain` times its input, plus `offset`."""

    def __init__(self, gain=1.0, offset=0.0):
        super().__init__()
        self.first, self.second, self.third, self.head = (torch.nn.Linear(64, 64) for _ in range(4))
        self.norm, self.gain, self.offset = torch.nn.LayerNorm(64), gain, offset

    def forward(self, x):
        stream = self.first(x * self.gain) + self.offset
        stream = stream + self.third(self.second(self.norm(stream)).relu())
        return self.head(self.norm(stream + (1000 * x).sin()))


@pytest.mark.parametrize(
    ("dtype", "options", "chosen"),
    [
        (torch.float32, {}, "bfloat16"),
        (torch.float32, {"gain": 1e8}, "bfloat16"),
        (torch.float32, {"offset": 300}, "float32"),
        (torch.bfloat16, {}, "bfloat16"),
        (torch.float16, {}, "float16"),
        (torch.float16, {"gain": 1e4}, "bfloat16"),
    ],
)
def test_the_type_suits_the_model(dtype, options, chosen):
    wide, x = Residual(**options), torch.randn(8, 64)
    assert precision_of(Residual(**options).to(dtype), wide, lambda: wide(x)).dtype == chosen


def program_of(original, recipe=None, **options):
    data = Data(torch.randn(8, 64), check=False, **options)
    return import_program(original, recipe, data, progress=False).program


def test_only_activations_between_products_are_rounded():
    original, x = Residual(gain=1e8), torch.randn(50, 64)
    program = program_of(original, fp8.Recipe(exclude=("second", "head")))
    assert "On a GPU, activations are bfloat16, which has the range of float32." in str(program.report)
    mod, weights = program.for_target(resolve_target(HOPPER))
    dtypes = [
        (graph.op_name(value), graph.dtype_of(var)) for var, value in graph.bindings_of(mod["main"]).items()
    ]
    products = [dtype for name, dtype in dtypes if name in ("matmul", "tvm_fp8.linear")]
    assert products == ["bfloat16", "bfloat16", "bfloat16", "float32"]
    assert {dtype for name, dtype in dtypes if name in ("sin", "nn.layer_norm")} == {"float32"}

    # A CPU runs that graph too, and bfloat16 has 8 bits.
    converted = {f"w{nth}": each for nth, each in enumerate(program.placed(weights, tvm.cpu())[1])}
    narrow = dataclasses.replace(program, graph=mod, weights=converted)
    got, expected = (on_a_cpu(each)(x) for each in (narrow, program))
    assert 2**-11 < (got - expected).norm() / expected.norm() < 2**-7


def test_the_tuner_sees_the_kernels_that_a_gpu_runs():
    model, target = on_a_cpu(program_of(Residual())), resolve_target(HOPPER)
    layers = [op for op, _ in _wanted(model, target, None, has_rows=False) if isinstance(op, Linear)]
    assert {op.out_dtype for op in layers[:-1]} == {"bfloat16"}


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(*each) for each in ((64, 256), (64, 256), (256, 64)))

    def forward(self, x):
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


def test_a_gate_is_stored_in_16_bits():
    mod, _ = program_of(Gated().bfloat16()).for_target(resolve_target(HOPPER))
    calls = [each for each in graph.bindings_of(mod["main"]).values() if graph.op_name(each) == QUANTIZE]
    assert graph.dtype_of(calls[-1].args[0]) == "bfloat16"


def on_a_cpu(program):
    target = resolve_target("llvm")
    return Model(program, target, Records.open(None, target))


def test_float32_stays_where_it_is_asked_for_or_nothing_hides_the_rounding():
    for program in program_of(Residual(), dtype="float32"), program_of(Residual(), fp8.Recipe(exclude="*")):
        assert program.report.dtype == "float32"
        assert {dtype for _, dtype in program.for_target(resolve_target(HOPPER))[1]} <= {
            "float32",
            "float8_e4m3fn",
        }
    with pytest.raises(ValueError, match="dtype must be one of"):
        fp8.compile_model(Residual(), dtype=torch.int8)


SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
MODELS = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(vocab_size=320, **SIZES)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=320, num_key_value_heads=1, **SIZES)
    ).bfloat16(),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=320, n_embd=128, n_head=2, n_layer=2, bos_token_id=0, eos_token_id=0
        )
    ).half(),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(image_size=192, **SIZES)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_is_as_near_the_original_as_a_cpu_in_float32(name, tmp_path):
    original = MODELS[name]().eval()
    model = fp8.compile_model(original, None, "cuda", progress=False, check=False)
    model.save(tmp_path)
    assert model.report.dtype == ("float16" if name == "gpt2" else "bfloat16")
    mask = (torch.arange(150) < torch.tensor([[150], [129], [3]])).long()
    inputs = [torch.randn(16, 3, 192, 192)] if name == "vit" else [torch.randint(320, (3, 150)), mask]
    names = original.main_input_name, "attention_mask"
    expected = original.float()(**dict(zip(names, inputs, strict=False)))[0].detach()
    error, in_float32 = (
        (each(*inputs) - expected).norm() for each in (model, fp8.load_model(tmp_path, "llvm"))
    )
    assert error < 1.1 * in_float32 + 2**-7 * expected.norm()
