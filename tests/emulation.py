"""The recipes in plain PyTorch, with its own FP8 cast."""

import copy
import functools

import ml_dtypes
import torch
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

# The blocks of the weights and of the activations. None spans a whole axis.
BLOCKS = {
    "rowwise": ((1, None), (1, None)),
    "per-tensor": ((None, None), (None, None)),
    "static": ((None, None), (None, None)),
    "block": ((128, 128), (1, 128)),
    "mx": ((1, 32), (1, 32)),
    "weight-only": ((1, None), None),
}
NARROW = "mxfp8", "mxfp4", "nvfp4"


def as_e2m1(x):
    return torch.from_numpy(x.clamp(-6, 6).cpu().numpy().astype(ml_dtypes.float4_e2m1fn).astype("f4")).to(x)


def narrowed(x, recipe):
    """By one of the NARROW recipes."""
    blocks = x.float().unflatten(-1, (-1, 16 if recipe == "nvfp4" else 32))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    if recipe == "mxfp8":
        scale = 2 ** (largest / 448).log2().ceil()
        return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)
    scale, second = 2 ** (largest.log2().floor() - 2), largest.max() / (6 * 448)
    if recipe == "nvfp4":
        scale = (largest / 6 / second).clamp(2**-9, 448).to(torch.float8_e4m3fn).float() * second
    return (as_e2m1(blocks / scale) * scale).flatten(-2)


@torch.no_grad()
def emulated_narrow(model, recipe):
    model = copy.deepcopy(model).float()
    for name, layer in model.named_modules():
        if name.endswith(".experts"):
            for matrix in (*layer.gate_up_proj, *layer.down_proj):
                matrix.copy_(narrowed(matrix, recipe))
        elif isinstance(layer, torch.nn.Linear | Conv1D) and name != "lm_head":
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(narrowed(weight, recipe))
            if recipe == "mxfp8":
                layer.register_forward_pre_hook(lambda _, args: narrowed(args[0], recipe))
    return model


def rounded(x, block, is_mx=False, largest=None):
    matrix = x.float().reshape(-1, x.shape[-1])
    rows, columns = (side or size for side, size in zip(block, matrix.shape, strict=True))
    padded = F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    largest = blocks.abs().amax((1, 3), keepdim=True) if largest is None else largest
    scale = (2 ** (largest.log2().floor() - 8) if is_mx else largest / 448).clamp(min=2.0**-126)
    values = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    return values.reshape(padded.shape)[: len(matrix), : matrix.shape[1]].reshape(x.shape)


class _Projection(torch.nn.Module):
    """Of all experts. An input is rounded before it is divided among them."""

    def __init__(self, stack):
        super().__init__()
        self.stack = stack.detach()

    def forward(self, x, picks):
        """x is (tokens, 1 or picks, K)."""
        x, out = x.expand(*picks.shape, -1), x.new_zeros(*picks.shape, self.stack.shape[1])
        for expert in picks.unique():
            out[picks == expert] = x[picks == expert] @ self.stack[expert].T
        return out

    def round(self, block, is_mx, parts):
        for matrix in (part for expert in self.stack for part in expert.chunk(parts if block[0] else 1)):
            matrix.copy_(rounded(matrix, block, is_mx))


class _Experts(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.gate_up_proj, self.down_proj = (
            _Projection(original.gate_up_proj),
            _Projection(original.down_proj),
        )
        self.act_fn = original.act_fn

    def forward(self, x, picks, shares):
        gate, up = self.gate_up_proj(x[:, None], picks).chunk(2, -1)
        return (self.down_proj(self.act_fn(gate) * up, picks) * shares[..., None]).sum(1)


@torch.no_grad()
def emulated(model, recipe, calibration=(), only=None):
    """A float32 copy. `calibration` holds batches of token ids, and `only` names the layers to round."""
    model, (w_block, x_block), largest = copy.deepcopy(model).float(), BLOCKS[recipe], {}
    for parent in [each for each in model.modules() if hasattr(each, "experts")]:
        parent.experts = _Experts(parent.experts)
    layers = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D | _Projection)
        and (name in only if only else name != "lm_head")
    }

    def observe(layer, args):
        largest[layer] = max(args[0].abs().max(), largest.get(layer, 0))

    hooks = [layer.register_forward_pre_hook(observe) for layer in layers]
    for ids in calibration if recipe == "static" else ():
        model(ids)
    for hook, layer in zip(hooks, layers, strict=True):
        hook.remove()
        if isinstance(layer, _Projection):
            layer.round(w_block, recipe == "mx", 2 if layers[layer].endswith("gate_up_proj") else 1)
        else:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(rounded(weight, w_block, recipe == "mx"))
        if x_block:
            round_input = functools.partial(
                rounded, block=x_block, is_mx=recipe == "mx", largest=largest.get(layer)
            )
            layer.register_forward_pre_hook(
                lambda _, args, round_input=round_input: (round_input(args[0]), *args[1:])
            )
    return model


def kl_divergence(expected, got):
    """For each token, on average."""
    before, after = (logits.double().flatten(0, -2).log_softmax(-1) for logits in (expected, got))
    return float(F.kl_div(after, before, reduction="batchmean", log_target=True))


def assert_same_but_for_ties(got, expected):
    """Sums in another order may tip a later rounding, which moves that token and those that attend to it."""
    errors = ((got.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()
    assert errors.max() < 0.1, errors.max()
    if not got.is_cuda:  # Hopper's 14-bit sums tip some rounding in nearly every token
        assert errors.quantile(0.25) < 1e-4, errors


def with_rounded_convolutions(model, names):
    """A copy in which these layers have a scale for each filter, and for each pixel of their input."""
    model, row = copy.deepcopy(model), (1, None)
    for layer in map(model.get_submodule, names):
        layer.weight.data = rounded(layer.weight.flatten(1), row).view(layer.weight.shape)
        layer.register_forward_pre_hook(lambda _, args: rounded(args[0].movedim(1, -1), row).movedim(-1, 1))
    return model
