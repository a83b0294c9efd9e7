"""A quantized layer's `.weight`: a tensor with no memory, which reads and writes the layer's codes."""

import functools
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from .layer import Quantized

aten = torch.ops.aten

FROZEN = "an FP8 weight is frozen and has no gradient: train an adapter, or exclude the layer"
_MATMULS = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__
_WRITES = tuple(
    getattr(Tensor, name)
    for name in (
        "__setitem__",
        "__iadd__",
        "__isub__",
        "__imul__",
        "add_",
        "sub_",
        "mul_",
        "copy_",
        "fill_",
        "zero_",
    )
)
_WIDE_PRODUCTS = {
    getattr(aten, name)
    for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "matmul", "linear", "einsum", "convolution")
}
_WIDE = (
    "this product dequantizes an FP8 weight and runs in wide precision: call the layer, or clone the weight"
)


def _as_layer(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The layer's own result, if that is what the call asks for."""
    if func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        x, weight, bias, is_transposed = given["input"], given["weight"], given.get("bias"), False
    elif (func in _MATMULS or func is torch.addmm) and not kwargs:
        *_, x, weight = args
        bias, is_transposed = args[0] if func is torch.addmm else None, True
    else:
        return None
    if not isinstance(weight, Weight | TracedWeight) or not weight.is_whole(is_transposed):
        return None
    if bias is not None and bias.ndim != 1:
        return weight.layer.multiply(x, None) + bias
    return weight.layer.multiply(x, bias)


class Weight(Tensor):
    """It is a view of the layer's (N, K) matrix. A write quantizes that whole matrix again."""

    layer: "Quantized"
    _is_hf_initialized = True  # or else transformers would fill it with random numbers after loading

    @staticmethod
    def __new__(cls: Any, layer: "Quantized", view: Tensor) -> "Weight":
        """`view` is on the meta device, and gives the shape, strides and dtype."""
        tensor = Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            view.stride(),
            view.storage_offset(),
            dtype=view.dtype,
            device=layer.weight_data.device,
        )
        tensor.layer = layer
        return tensor

    def is_whole(self, is_transposed: bool) -> bool:
        (n, k), order = self.layer._shape, -1 if is_transposed else 1
        return (self.shape[::order], self.stride()[::order]) == ((n, k), (k, 1))

    def _within(self, matrix: Tensor) -> Tensor:
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    def _values(self) -> Tensor:
        return self._within(self.layer.dequantized().to(self.dtype))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not self.is_whole(self.layer._is_transposed):
            raise RuntimeError("a part of an FP8 weight cannot be given new data: use copy_")
        self.layer.weight = values

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> "Weight":
        if requires_grad:
            raise RuntimeError(FROZEN)
        return self

    def numpy(self, *, force: bool = False) -> Any:
        """The array is read-only, since NumPy's writes would not reach the layer."""
        values = self._values().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self._values().tolist()

    @functools.cached_property
    def _copy(self) -> Tensor:
        """A wide copy, for code that reads memory itself. It lives as long as this view does."""
        return self._values()

    def data_ptr(self) -> int:
        return self._copy.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._copy.untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._values().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values()

    def __repr__(self, **options: Any) -> str:
        return repr(self._values())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (result := _as_layer(func, args, kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} cannot change the shape of an FP8 weight: assign to the layer's weight")
        if op.is_view and isinstance(first, Weight) and op is not aten.view.dtype:
            return _view_of(first, op, args[1:], kwargs)
        if op.overloadpacket in _WIDE_PRODUCTS:
            warnings.warn(_WIDE, stacklevel=2)
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        changed = (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)
        written = [
            each for each in tree_leaves([given.get(name) for name in changed]) if isinstance(each, cls)
        ]
        # A write works in float32, so that the rest of the matrix is not rounded to 16 bits as well.
        matrices = {each.layer: each.layer.dequantized() for each in written}

        def plain(each: Weight) -> Tensor:
            return each._within(matrices[each.layer]) if each.layer in matrices else each._values()

        args, kwargs = tree_map_only(Weight, plain, (args, kwargs))
        result = op(*_widened(args) if written else args, **kwargs)
        for layer, matrix in matrices.items():
            layer.quantize(matrix)
        for each in written:
            each.__dict__.pop("_copy", None)
        return written[0] if written and isinstance(result, Tensor) else result


def _widened(args: tuple) -> tuple:
    """Sources become float32 like the matrix, since some operators take no mix of dtypes."""
    return args[0], *tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, args[1:])


def _view_of(weight: Weight, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Composite operators such as `reshape` and `to` come here in inference mode, and may need a copy."""
    if (result := op.decompose(weight, *args, **kwargs)) is not NotImplemented:
        return result
    matrix = torch.empty(weight.layer._shape, dtype=weight.dtype, device="meta")
    with torch.inference_mode(weight.is_inference()):
        views = op(weight._within(matrix), *args, **kwargs)
        return tree_map_only(Tensor, lambda view: Weight(weight.layer, view), views)


class TracedWeight(Tensor):
    """The dequantized values, while torch.compile or torch.export traces. It drops them if they go unused."""

    layer: "Quantized"
    is_transposed: bool

    @staticmethod
    def of(layer: "Quantized", values: Tensor, is_transposed: bool) -> "TracedWeight":
        weight = values.as_subclass(TracedWeight)
        weight.layer, weight.is_transposed = layer, is_transposed
        return weight

    def is_whole(self, is_transposed: bool) -> bool:
        return is_transposed == self.is_transposed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (result := _as_layer(func, args, kwargs or {})) is not None:
            return result
        if func in _WRITES and isinstance(args[0], TracedWeight):
            raise RuntimeError("an FP8 weight cannot be written to in traced code")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func in (Tensor.t, torch.t) or func == Tensor.T.__get__:
            return TracedWeight.of(args[0].layer, result, not args[0].is_transposed)
        return result
