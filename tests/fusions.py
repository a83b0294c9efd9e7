"""Seeded Relax programs in which TVM fuses views and arithmetic around a reduction, and the same in torch."""

import math
import random

import numpy as np
import torch
import tvm
from support import tvm_device, variable
from torch.nn import functional as F
from tvm import relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8

_SIZES = 1, 1, 2, 3, 4, 4, 8, 8, 17, 32, 64
_MOST_ELEMENTS = 20_000


class Program:
    """`x` is the result so far, and `value` is what torch makes of it in float64."""

    def __init__(self, seed, builder):
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.variables, self.inputs, self.steps = [], [], []
        shape = [self.rng.choice(_SIZES) for _ in range(self.rng.randint(2, 4))]
        shape[self.rng.randrange(len(shape))] = self.rng.choice((*_SIZES, 128, 300))
        while math.prod(shape) > _MOST_ELEMENTS:
            shape[shape.index(max(shape))] //= 2
        free = [self.rng.random() < 0.15 for _ in shape]
        self.x, self.value = self.first = self.new(shape, free)
        self.steps.append(str(self.x.ty))
        views = self.cut, self.permute, self.flip, self.flatten, self.repeat, self.pad, self.join, self.take
        others = self.shift, self.bias, self.unsqueeze, self.stretch, self.with_input, self.outer_sum
        reductions = self.reduce, self.reduce, self.matmul, self.matmul, self.conv, self.pool, self.normalize
        for steps, counts in (
            (views + others, (0, 0, 1, 2)),
            (reductions, (1,)),
            (views + others, (1, 1, 2, 3)),
        ):
            for _ in range(self.rng.choice(counts)):
                while not (step := self.rng.choice(steps)()):
                    pass
                x, self.value, said = step
                self.x = builder.emit(x)
                self.steps.append(said)

    def new(self, shape, free=()):
        value = torch.randint(-3, 4, tuple(shape), generator=self.generator).double()
        sizes = [tirx.Var("n", "int64") if any(free[n : n + 1]) else each for n, each in enumerate(shape)]
        self.variables.append(variable(f"x{len(self.inputs)}", sizes))
        self.inputs.append(value.float().numpy())
        return self.variables[-1], value

    @property
    def sizes(self):
        return list(self.x.ty.shape)

    def is_fixed(self, *axes):
        return all(isinstance(self.sizes[axis], tirx.IntImm) for axis in axes)

    def axis(self):
        return self.rng.randrange(self.value.ndim)

    def can_grow(self):
        return self.value.numel() < 4 * _MOST_ELEMENTS and self.value.ndim < 5

    def cut(self):
        axis = self.axis()
        size = self.value.shape[axis]
        start = self.rng.choice((0, self.rng.randrange(size)))
        end, step = self.rng.choice((size, self.rng.randint(start + 1, size))), self.rng.choice((1, 1, 2))
        x = R.strided_slice(self.x, [axis], [start], [end], [step], assume_inbound=True)
        return (
            x,
            self.value.index_select(axis, torch.arange(start, end, step)),
            f"cut {axis} {start}:{end}:{step}",
        )

    def permute(self):
        order = self.rng.sample(range(self.value.ndim), self.value.ndim)
        return R.permute_dims(self.x, order), self.value.permute(order), f"permute {order}"

    def flip(self):
        axis = self.axis()
        return R.flip(self.x, axis), self.value.flip(axis), f"flip {axis}"

    def flatten(self):
        axis, sizes = self.axis(), self.sizes
        if axis and self.rng.random() < 0.6:
            sizes[axis - 1 : axis + 1] = [sizes[axis - 1] * sizes[axis]]
            return R.reshape(self.x, sizes), self.value.flatten(axis - 1, axis), f"flatten {axis}"
        if self.is_fixed(axis) and self.value.shape[axis] % 2 == 0 and self.can_grow():
            sizes[axis : axis + 1] = 2, self.value.shape[axis] // 2
            return R.reshape(self.x, sizes), self.value.unflatten(axis, (2, -1)), f"unflatten {axis}"

    def repeat(self):
        axis = self.axis()
        if self.can_grow():
            return R.repeat(self.x, 2, axis), self.value.repeat_interleave(2, axis), f"repeat {axis}"

    def pad(self):
        widths = [0] * (2 * self.value.ndim - 2) + [1, 2]
        return R.nn.pad(self.x, widths), F.pad(self.value, (1, 2)), "pad"

    def join(self):
        axis = self.axis()
        x = R.concat([self.x, R.negative(self.x)], axis)
        if self.can_grow():
            return x, torch.cat([self.value, -self.value], axis), f"join {axis}"

    def take(self):
        axis = self.axis()
        picks = torch.randint(self.value.shape[axis], (3,), generator=self.generator)
        return (
            R.take(self.x, relax.const(picks.numpy()), axis),
            self.value.index_select(axis, picks),
            f"take {axis}",
        )

    def shift(self):
        return R.abs(R.add(self.x, relax.const(1.0))), (self.value + 1).abs(), "shift"

    def bias(self):
        shape = [
            size if self.is_fixed(axis) and self.rng.random() < 0.6 else 1
            for axis, size in enumerate(self.value.shape)
        ]
        var, value = self.new(shape)
        return R.add(self.x, var), self.value + value, f"bias {shape}"

    def unsqueeze(self):
        axis = self.rng.randint(0, self.value.ndim)
        if self.can_grow():
            return R.expand_dims(self.x, axis), self.value.unsqueeze(axis), f"unsqueeze {axis}"

    def stretch(self):
        axis, size = self.rng.randint(0, self.value.ndim), self.rng.choice((2, 5))
        if self.can_grow():
            var, value = self.new([size] + [1] * (self.value.ndim - axis))
            x = R.add(R.expand_dims(self.x, axis), var)
            return x, self.value.unsqueeze(axis) + value, f"stretch {axis} by {size}"

    def with_input(self):
        var, value = self.first
        pairs = list(zip(self.sizes[::-1], list(var.ty.shape)[::-1], strict=False))
        if all(
            a.same_as(b) or (isinstance(a, tirx.IntImm) and str(a) in (str(b), "T.int64(1)"))
            for a, b in pairs
        ):
            return R.subtract(var, self.x), value - self.value, "from the input"

    def outer_sum(self):
        if self.value.shape[-1] <= 17 and self.can_grow():
            x = R.subtract(R.expand_dims(self.x, -1), R.expand_dims(self.x, -2))
            return x, self.value.unsqueeze(-1) - self.value.unsqueeze(-2), "outer"

    def reduce(self):
        axes = sorted(self.rng.sample(range(self.value.ndim), self.rng.randint(1, self.value.ndim)))
        keeps, name = len(axes) == self.value.ndim or self.rng.random() < 0.5, self.rng.choice("ssma")
        if name == "a":
            x = R.astype(R.argmax(self.x, axes[0], keepdims=True), "float32")
            return x, self.value.argmax(axes[0], keepdim=True).double(), f"argmax {axes[0]}"
        ours, theirs = (R.sum, torch.sum) if name == "s" else (R.max, torch.amax)
        return ours(self.x, axes, keeps), theirs(self.value, axes, keeps), f"{theirs.__name__} {axes} {keeps}"

    def matmul(self):
        columns, is_transposed = self.rng.choice(_SIZES), self.rng.random() < 0.5
        if self.is_fixed(-1) and self.value.numel() // self.value.shape[-1] * columns < 8 * _MOST_ELEMENTS:
            depth, dtype = self.value.shape[-1], self.rng.choice(("float32", "float32", "float16"))
            batches = self.value.shape[:-2] if self.is_fixed(*range(self.value.ndim - 2)) else ()
            shape = (
                *self.rng.choice(((), batches)),
                *((columns, depth) if is_transposed else (depth, columns)),
            )
            var, value = self.new(shape)
            if is_transposed:
                var, value = R.permute_dims(var, [*range(len(shape) - 2), -1, -2]), value.mT
            x = R.matmul(R.astype(self.x, dtype), R.astype(var, dtype), "float32")
            return x, self.value @ value, f"matmul {shape} {is_transposed} {dtype}"

    def conv(self):
        if self.value.ndim in (3, 4) and self.is_fixed(1):
            rank, channels = self.value.ndim - 2, self.value.shape[1]
            groups, width = self.rng.choice((1, channels)), self.rng.choice((1, 3))
            stride = self.rng.choice((1, 2))
            var, value = self.new([groups * self.rng.choice((1, 2, 4)), channels // groups, *[width] * rank])
            x = getattr(R.nn, f"conv{rank}d")(self.x, var, stride, width // 2, groups=groups)
            value = getattr(F, f"conv{rank}d")(self.value, value, None, stride, width // 2, groups=groups)
            return x, value, f"conv {var.ty} {stride} {groups}"

    def pool(self):
        if self.value.ndim == 4:
            return R.nn.max_pool2d(self.x, 3, 2, 1), F.max_pool2d(self.value, 3, 2, 1), "pool"

    def normalize(self):
        axis = self.rng.choice((self.axis(), self.value.ndim - 1))
        if self.rng.random() < 0.5 or not self.is_fixed(-1):
            return R.nn.softmax(self.x, axis), self.value.softmax(axis), f"softmax {axis}"
        (gain, gains), (bias, biases) = self.new(self.value.shape[-1:]), self.new(self.value.shape[-1:])
        value = F.layer_norm(self.value, gains.shape, gains, biases, eps=1)
        return R.nn.layer_norm(self.x, gain, bias, -1, epsilon=1.0), value, "layer_norm"


def module_of(seeds):
    programs, builder = [], relax.BlockBuilder()
    for seed in seeds:
        with builder.function(f"program{seed}"):
            with builder.dataflow():
                programs.append(Program(seed, builder))
                result = builder.emit_output(programs[-1].x)
            builder.emit_func_output(result, programs[-1].variables)
    return builder.get(), programs


def mistakes(seeds, target):
    """What is wrong with each program, and its steps. They share a library, which is quicker to compile."""
    (mod, programs), device = module_of(seeds), tvm_device(target)
    machine, found = relax.VirtualMachine(fp8.compile(mod, target), device), []
    for seed, program in zip(seeds, programs, strict=True):
        got = machine[f"program{seed}"](
            *(tvm.runtime.tensor(each, device) for each in program.inputs)
        ).numpy()
        if got.shape != program.value.shape or not np.allclose(got, program.value.numpy(), 1e-4, 1e-4):
            found.append(f"seed {seed}: {'; '.join(program.steps)}")
    return found
