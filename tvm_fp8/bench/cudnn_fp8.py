"""cuDNN's FP8 attention, as a peer. torch does not offer it, so it needs nvidia-cudnn-frontend."""

from collections.abc import Callable, Sequence

import cudnn
import torch

from ..runtime.quantized import QuantizedTensor

_WEIGHT_SCALE, _OUTPUT_SCALE = 256.0, 64.0


def cudnn_attention(operands: Sequence[QuantizedTensor], causal: bool) -> Callable[[], torch.Tensor]:
    """A call on these operands, which are e4m3 by tensor. Its output is e4m3 too."""
    narrow, wide, handle = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT, cudnn.create_handle()
    graph = cudnn.pygraph(
        io_data_type=narrow, intermediate_data_type=wide, compute_data_type=wide, handle=handle
    )
    inputs = {name: each.data.transpose(1, 2) for name, each in zip("qkv", operands, strict=True)}
    numbers = {f"descale_{name}": float(each.scale) for name, each in zip("qkv", operands, strict=True)}
    numbers |= {"scale_s": _WEIGHT_SCALE, "descale_s": 1 / _WEIGHT_SCALE, "scale_o": _OUTPUT_SCALE}
    inputs |= {name: torch.full((1, 1, 1, 1), value, device="cuda") for name, value in numbers.items()}

    def dtype_of(tensor: torch.Tensor) -> object:
        return wide if tensor.dtype == torch.float32 else narrow

    nodes = {
        name: graph.tensor(dim=list(each.shape), stride=list(each.stride()), data_type=dtype_of(each))
        for name, each in inputs.items()
    }
    scale = operands[0].shape[-1] ** -0.5
    result, _, *maxima = graph.sdpa_fp8(
        **nodes, generate_stats=False, attn_scale=scale, use_causal_mask=causal
    )
    outputs = [torch.empty_like(inputs["q"]), *(torch.empty_like(inputs["scale_o"]) for _ in maxima)]
    for node, tensor in zip([result, *maxima], outputs, strict=True):
        node.set_output(True).set_dim(list(tensor.shape)).set_stride(list(tensor.stride()))
        node.set_data_type(dtype_of(tensor))
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    bound = dict(zip([*nodes.values(), result, *maxima], [*inputs.values(), *outputs], strict=True))
    workspace = torch.empty(max(graph.get_workspace_size(), 16), device="cuda", dtype=torch.uint8)

    def call() -> torch.Tensor:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(bound, workspace, handle=handle)
        return outputs[0]

    return call
