"""Turns the FP8 QuantizeLinear and DequantizeLinear around an ONNX graph's matmuls into quantized layers."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from ...numerics import codec
from ...numerics.formats import NATIVE, Format, get_format
from ...numerics.scaling import Encoding, Scaling
from ...quantization.scheme import Scheme
from ...quantization.weights import Prequantized
from ...runtime.quantized import QuantizedTensor


class _Codes(NamedTuple):
    """What a constant was dequantized from."""

    data: np.ndarray
    scale: np.ndarray  # with an entry for each block, and as many axes as the data
    block: tuple[int, ...]


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def output_dtype(options: dict[str, Any], otherwise: object) -> str:
    code = options.get("output_dtype")
    return str(helper.tensor_dtype_to_np_dtype(code) if code else otherwise)


def is_fp8(dtype: object) -> bool:
    return str(dtype).startswith("float8")


def _label(node: NodeProto) -> str:
    return f"the {node.op_type} that gives {node.output[0]!r}"


def _grid(node: NodeProto, shape: tuple[int, ...], scale: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """The scale for each block, and the blocks' shape."""
    axis, size, block = attributes(node).get("axis", 1), attributes(node).get("block_size", 0), list(shape)
    try:
        if size:
            block = [1] * len(shape)
        if size or scale.size > 1:
            block[axis] = size or 1
        grid = tuple(-(-whole // part) for whole, part in zip(shape, block, strict=True))
        if size and scale.shape != grid:
            raise ValueError
        return scale.reshape(grid), tuple(block)
    except (ValueError, IndexError, ZeroDivisionError):
        raise ValueError(f"{_label(node)} has a scale of the shape {scale.shape} for {shape}") from None


def _spread(scale: np.ndarray, block: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(block):
        if scale.shape[axis] > 1:
            scale = scale.take(np.arange(shape[axis]) // size, axis)
    return scale


def _scaling(block: tuple[int, ...], shape: tuple[int, ...]) -> Scaling:
    if block[1] < shape[1] or 1 < block[0] < shape[0]:
        return block[0], block[1]
    return "row" if block[0] < shape[0] else "tensor"


class Folded:
    """The graph's nodes and constants, with each quantized constant dequantized.

    `given` has the codes of those that are the weight of a matmul, each of which gets a constant of its own.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.nodes: list[NodeProto] = []
        self.given: dict[str, Prequantized] = {}
        self.has_fp8 = False
        self._codes: dict[str, _Codes] = {}
        self._producers: dict[str, NodeProto] = {}
        self._formats = {
            each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name
            for each in graph.input
            if each.type.tensor_type.elem_type
        }
        for original in graph.node:
            node = NodeProto()
            node.CopyFrom(original)
            if node.domain not in ("", "ai.onnx"):
                raise NotImplementedError(f"TVM cannot import the operator {node.domain}.{node.op_type}")
            if not self._fold(node):
                self._take_layer(node)
                self.nodes.append(node)
                self._producers |= dict.fromkeys(node.output, node)

    def _zero_point(self, node: NodeProto) -> np.ndarray | None:
        zero = self.constants.get(node.input[2]) if len(node.input) > 2 else None
        if zero is not None and is_fp8(zero.dtype) and zero.astype(np.float32).any():
            raise ValueError(f"{_label(node)} has a zero point, which must be 0 for FP8")
        return zero

    def _format(self, node: NodeProto) -> Format | None:
        """Of a QuantizeLinear's output or a DequantizeLinear's input, if it is FP8."""
        zero = self._zero_point(node)
        if node.op_type == "QuantizeLinear":
            name = output_dtype(attributes(node), getattr(zero, "dtype", ""))
            self._formats[node.output[0]] = name
        else:
            data = self.constants.get(node.input[0])
            name = self._formats.get(node.input[0], "") if data is None else data.dtype.name
        self.has_fp8 |= is_fp8(name)
        return get_format(name) if is_fp8(name) else None

    def _fold(self, node: NodeProto) -> bool:
        result, options = node.output[0], attributes(node)
        inputs = [self.constants.get(name) for name in node.input[:2]]
        if node.op_type == "Constant" and "value" in options:
            self.constants[result] = numpy_helper.to_array(options["value"])
        elif node.op_type in ("Identity", "Transpose") and inputs[0] is not None:
            axes = list(range(inputs[0].ndim))
            axes = axes if node.op_type == "Identity" else options.get("perm", axes[::-1])
            self.constants[result] = inputs[0].transpose(axes)
            if codes := self._codes.get(node.input[0]):
                block = tuple(codes.block[axis] for axis in axes)
                self._codes[result] = _Codes(codes.data.transpose(axes), codes.scale.transpose(axes), block)
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            fmt = self._format(node)
            if fmt and inputs[0] is not None and inputs[1] is not None:
                self._rescale(node, fmt, inputs[0], inputs[1])
        return result in self.constants

    def _rescale(self, node: NodeProto, fmt: Format, x: np.ndarray, scale: np.ndarray) -> None:
        grid, block = _grid(node, x.shape, scale)
        spread, options = _spread(grid, block, x.shape), attributes(node)
        if node.op_type == "QuantizeLinear":
            result = codec.encode(x / spread, fmt, saturate=bool(options.get("saturate", 1))).view(fmt.name)
        else:
            result = (x.astype(np.float32) * spread.astype(np.float32)).astype(
                output_dtype(options, scale.dtype)
            )
            self._codes[node.output[0]] = _Codes(x, grid.astype(np.float32), block)
        if not all(np.isfinite(each.astype(np.float32)).all() for each in (x, result)):
            raise ValueError(f"{node.input[0]} or its scale {node.input[1]} holds NaN or infinity")
        self.constants[node.output[0]] = np.asarray(result)

    def _static_scale(self, node: NodeProto | None, op_type: str) -> tuple[Format, float] | None:
        if node is None or node.op_type != op_type or (scale := self.constants.get(node.input[1])) is None:
            return None
        fmt = self._format(node)
        return (fmt, scale.item()) if fmt in NATIVE and fmt and scale.size == 1 and scale.item() > 0 else None

    def _take_input(self, node: NodeProto) -> tuple[Format, float] | None:
        """The format and static scale of a matmul's input. Its layer stands for the two nodes before."""
        before = self._producers.get(node.input[0])
        static = self._static_scale(before, "DequantizeLinear")
        first = self._producers.get(before.input[0]) if before and static else None
        if before and first and self._static_scale(first, "QuantizeLinear") == static:
            is_plain = attributes(first).get("saturate", 1) and not attributes(before).get("output_dtype")
            # Otherwise the layer rounds again, to the codes that the values came from.
            node.input[0] = first.input[0] if is_plain else node.input[0]
        return static

    def _take_layer(self, node: NodeProto) -> None:
        """An input that has no static scale of its own goes in as the graph dequantizes it: weight-only."""
        codes = self._codes.get(node.input[1]) if node.op_type in ("MatMul", "Gemm") else None
        if codes is None or codes.data.ndim != 2:
            return
        options, step = attributes(node), 1 if attributes(node).get("transB") else -1
        data, scale = (np.ascontiguousarray(each.transpose((0, 1)[::step])) for each in codes[:2])
        weight = QuantizedTensor(data, scale, data.dtype.name, _scaling(codes.block[::step], data.shape))
        layer = Prequantized(Scheme(weight._encoding, None), weight)
        if options.get("alpha", 1) == 1 and (static := self._take_input(node)):
            scheme = Scheme(weight._encoding, Encoding(static[0], "tensor"), is_static=True)
            layer = Prequantized(scheme, weight, static[1])
        name = node.name or node.output[0]
        while name in self.constants or name in self._producers or name in node.output:
            name += "'"
        self.constants[name], self.given[name] = self.constants[node.input[1]], layer
        node.input[1] = name
