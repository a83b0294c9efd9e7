"""A float32 view of a torch module that holds none of its large weights, and reads each when it is used."""

import contextlib
import contextvars
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._pytree import tree_map_only

from ...torch.experts import stacks_of
from ...torch.layer import Quantized
from ...torch.modules import linear_layers
from ...torch.stack import Stack

aten = torch.ops.aten

LEAST_STREAMED = 2**12  # elements of a weight
_WIDENED_AT_ONCE = {"cpu": 2**21, "cuda": 2**25}
_SKETCH_RANK = 32
_sketches = contextvars.ContextVar("sketches", default=False)


@contextlib.contextmanager
def sketched() -> Iterator[None]:
    """Within it, a large matrix is replaced by one of low rank, which is far quicker to multiply by.

    That serves to compare two ways of running one model, since every input still reaches every output.
    """
    token, threads = _sketches.set(True), torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads would spend such small products waiting
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        _sketches.reset(token)


@functools.cache
def _projection(k: int) -> Tensor:
    """It keeps the size of a product about as it was."""
    return torch.randn(k, _SKETCH_RANK, generator=torch.Generator().manual_seed(0)) / _SKETCH_RANK**0.5


class Streamed(Tensor):
    """To torch, a float32 tensor on the CPU. `read` gives its values, in any dtype and on any device."""

    read: Callable[[], Tensor]
    read_expert: Callable[[int], Tensor] | None = None  # of a stack, where that is quicker
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, shape: Any, strides: Any, read: Callable[[], Tensor]) -> "Streamed":
        tensor = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=torch.float32, device="cpu")
        tensor.read = read
        return tensor

    def whole(self) -> Tensor:
        return self.read().cpu().float()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Products and lookups widen a part at a time. Any other operator gets the whole weight."""
        first, last = args[0], args[-1]
        if op is aten.t.default or (op is aten.permute.default and list(last) == [1, 0]):
            return Streamed(first.shape[::-1], first.stride()[::-1], lambda: first.read().T)
        if op is aten.select.int and first.read_expert and args[1] == 0:
            return Streamed(first.shape[1:], first.stride()[1:], functools.partial(first.read_expert, last))
        if op is aten.embedding.default:
            return _rows_of(first.read(), args[1])
        is_product = op in (aten.mm.default, aten.addmm.default) and not kwargs
        if is_product and not any(isinstance(each, Streamed) for each in args[:-1]):
            product = _multiplied(args[-2], last.read())
            return product if op is aten.mm.default else product.add_(first)
        args, kwargs = tree_map_only(Streamed, Streamed.whole, (args, kwargs or {}))
        return op(*args, **kwargs)


def _rows_of(table: Tensor, indices: Tensor) -> Tensor:
    """On a GPU, torch would answer an index that is out of range by ending the process's use of it."""
    if indices.numel() and not 0 <= indices.min() <= indices.max() < len(table):
        raise IndexError("index out of range in an embedding")
    return table[indices.to(table.device)].cpu().float()


def _multiplied(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies on the weight's device. A GPU takes float64, since its float32 may round to TF32."""
    if _sketches.get() and len(weight) > 4 * _SKETCH_RANK:
        x, weight = x @ _projection(len(weight)), weight[:_SKETCH_RANK]
    dtype = torch.float32 if weight.is_cpu else torch.float64
    columns = max(_WIDENED_AT_ONCE[weight.device.type] // len(weight), 1)
    x, parts = x.to(weight.device, dtype), weight.split(columns, 1)
    return torch.cat([(x @ part.to(dtype)).float() for part in parts], 1).cpu()


def _values_of(stack: Stack | Tensor, read: Callable[[Tensor], Tensor], expert: Any = ...) -> Tensor:
    return (
        stack.dequantized(read(stack.weight_data), expert)
        if isinstance(stack, Stack)
        else read(stack)[expert]
    )


def float32_views(module: Module, read: Callable[[Tensor], Tensor]) -> tuple[Module, Module]:
    """One copy to trace, whose large weights are memory that is never touched, and one to run.

    `read` gives the values of a tensor of `module`. Quantized layers and stacks become plain ones.
    """
    copies: dict[int, Any] = {}
    streamed: dict[int, Any] = {}

    def stand_in(shape: Any, values: Callable[[], Tensor]) -> Parameter:
        hollow = Parameter(torch.empty(shape, dtype=torch.float32, device="cpu"))
        streamed[id(hollow)] = Streamed(shape, hollow.stride(), values)
        streamed[id(hollow)]._is_param = True  # as torch marks a parameter of another class
        return hollow

    stacks = [getattr(*place) for place in stacks_of(module).values()]
    for each in filter(_can_stream, set(module.parameters()).difference(stacks)):
        copies[id(each)] = stand_in(each.shape, lambda each=each: read(each))  # type: ignore[misc]
    for layer in (each for each in linear_layers(module).values() if isinstance(each, Quantized)):
        plain = copies[id(layer)] = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight = stand_in(plain.weight.shape, lambda x=layer: x.dequantized(read(x.weight_data)))  # type: ignore[misc]
        plain.bias = copy.deepcopy(layer.bias, copies)
    of_a_layer = functools.lru_cache(2)(read)  # a layer reads its two stacks in turn, once for each expert
    for stack in stacks:
        if isinstance(stack, Stack) or stack.is_meta or _can_stream(stack):
            copies[id(stack)] = stand_in(stack.shape, functools.partial(_values_of, stack, read))
            streamed[id(copies[id(stack)])].read_expert = functools.partial(_values_of, stack, of_a_layer)
    hollow = copy.deepcopy(module, copies)
    owners = [(copies[id(owner)], own) for owner, own in stacks_of(module).values() if own in owner._modules]
    for owner, own in owners:
        owner._parameters[own] = owner._modules.pop(own)
    hollow.to("cpu", torch.float32).eval()
    shared = {id(each): each for each in itertools.chain(hollow.parameters(), hollow.buffers())}
    return hollow, copy.deepcopy(hollow, shared | streamed)


def hold_weights(module: Module) -> None:
    """Makes a module of `float32_views` an ordinary one, which is as fast as torch can be."""
    wholes = {each: Parameter(each.whole()) for each in module.parameters() if isinstance(each, Streamed)}
    for owner in module.modules():
        owner._parameters.update({name: wholes.get(each, each) for name, each in owner._parameters.items()})


def _can_stream(weight: Parameter) -> bool:
    is_plain = (
        type(weight) is Parameter
        and weight.layout == torch.strided
        and weight.device.type in _WIDENED_AT_ONCE
    )
    is_large = is_plain and weight.ndim > 1 and weight.numel() >= LEAST_STREAMED
    return is_large and weight.is_floating_point() and weight.is_contiguous()
