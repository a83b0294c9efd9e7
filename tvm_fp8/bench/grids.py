"""The shapes that each benchmark times, and the pairs that it compares."""

import random

Shape = tuple[int, int, int]

LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
QWEN_2_5_7B = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))
_GRID_M, _ODD_M = (1, 16, 128, 1024, 4096), (3, 48, 200, 3000)
GPU_GRID = [(m, n, k) for m in _GRID_M for n, k in LLAMA_3_8B]
MORE_SHAPES = [
    (m, n, k)
    for rows, layers in ((_GRID_M, QWEN_2_5_7B), (_ODD_M, LLAMA_3_8B))
    for m in rows
    for n, k in layers
]
# Merged Q, K and V, the output, merged gate and up, and down.
_REAL_LAYERS = [
    *LLAMA_3_8B,
    *QWEN_2_5_7B,
    *((15360, 5120), (5120, 5120), (27648, 5120), (5120, 13824)),  # Llama-2-13B
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),  # Llama-3-70B
    *((8192, 3584), (3584, 4096), (28672, 3584), (3584, 14336)),  # Gemma-2-9B
    *((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)),  # Llama-3.2-1B
    *((9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),  # Phi-3-mini
]
_seeded = random.Random(0)
SEEDED_SHAPES = sorted((round(8192 ** _seeded.random()), *_seeded.choice(_REAL_LAYERS)) for _ in range(100))
NARROW_GRIDS = {
    name: [(m, n, k) for m in rows for n, k in LLAMA_3_8B]
    for name, rows in {"few_tokens": (1, 16), "some_tokens": (128,), "many_tokens": (1024, 4096)}.items()
}
CPU_NARROW_GRID = [(1, n, k) for n, k in LLAMA_3_8B]
QUANTIZE_GRID = [(m, k) for m in _GRID_M for k in (4096, 14336)]
MLP_GRID = [(1,), (16,), (2048,)]
DECODER_GRID = [(1,), (2048,)]
PATHS_GRID = [(m, 4096, 4096) for m in (1, 16, 32, 64, 128, 256, 512, 1024, 4096)]
CPU_GRID = [(m, 4096, 4096) for m in (1, 16, 128, 512)]
# The batch, the side of its images, and their channels, which are as many as the filters.
CONVOLUTION_GRID = [(64, 28, 128), (64, 14, 256), (64, 7, 512), (2, 64, 640)]
CONVOLUTION_RATIOS = [("cudnn_bf16", ours) for ours in ("rowwise", "per_tensor", "with_quantize", "bf16")]
# The batch, the tokens, the heads of q and of k, their width, and whether it is causal.
PREFILL_GRID = [
    *((batch, tokens, 32, 8, 128, 1) for batch, tokens in ((8, 512), (1, 2048), (1, 8192), (1, 16384))),
    (1, 8192, 32, 8, 128, 0),
    (32, 512, 12, 12, 64, 0),
    (1, 8192, 32, 8, 64, 1),
    (1, 8192, 16, 8, 256, 1),
]
DECODE_GRID = [(batch, keys, 32, 8, 128) for batch, keys in ((1, 1024), (1, 32768), (32, 2048), (128, 1024))]
CPU_ATTENTION_GRID = [
    (*each, 32, 8, 128) for each in ((1, 1024, 1024), (1, 1, 1024), (1, 1, 8192), (8, 1, 2048))
]
# For the experts that a token picks, all experts, N and K: the microseconds of torch's bfloat16 and of
# DeepGEMM 2.6.1 with blocks of 128, at 16, 256 and 4096 tokens, on an H100 80GB HBM3 with torch 2.11.
_RECORDED = {
    (8, 128, 1536, 2048): ((195, 119), (300, 176), (446, 251)),
    (8, 128, 2048, 768): ((126, 66), (165, 100), (262, 157)),
    (2, 8, 28672, 4096): ((717, 364), (697, 365), (2965, 1682)),
}
DEEPGEMM_SHARES: dict[tuple[int, ...], float] = {
    (*layer, tokens): deepgemm / bf16
    for layer, times in _RECORDED.items()
    for tokens, (bf16, deepgemm) in zip((16, 256, 4096), times, strict=True)
}
GROUPED_GRID = list(DEEPGEMM_SHARES)
EXPERT_LAYERS_GRID = [(1,), (64,), (4096,)]
# Each ratio is the peer's time over ours.
GPU_RATIOS = [
    ("torch_rowwise", "rowwise"),
    ("cublaslt_tensor", "rowwise"),
    ("best_fast", "rowwise_fast"),
    ("torch_block", "block"),
    ("cublas_bf16", "weight_only"),
]
PREFILL_RATIOS = [
    ("cudnn_bf16", "bf16"),
    ("cudnn_fp8", "fp8_by_tensor"),
    ("cudnn_bf16", "fp8_recipe"),
    ("cudnn_bf16", "fp8_by_row"),
]
DECODE_RATIOS = [("cudnn_bf16", "fp8_pages"), ("cudnn_bf16", "bf16")]
CPU_ATTENTION_RATIOS = [("torch_float32", "float32"), ("torch_float32", "fp8_k_and_v")]
QUANTIZE_RATIOS = [("torch_by_row", "by_row"), ("torch_by_block", "by_block")]
MLP_RATIOS = [("torch_bf16", "relax_fp8")]
DECODER_RATIOS = [("bf16", "fp8"), ("bf16_compiled", "fp8_compiled"), ("torch_model", "relax_model")]
GROUPED_RATIOS = [
    ("torch_bf16", "row"),
    ("torch_rowwise", "row"),
    ("deepgemm_recorded", "block"),
    ("torch_bf16", "weight_only"),
]
EXPERT_LAYERS_RATIOS = DECODER_RATIOS[:2]
CPU_RATIOS = [("numpy_float32", "weight_only"), ("numpy_float32", "rowwise")]


def parse_shape(text: str, memory: int) -> Shape:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != 3 or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--shape takes three positive numbers, as in 16,4096,4096, not {text!r}")
    m, n, k = map(int, parts)
    if 24 * (m * k + n * k + m * n) > memory:
        raise ValueError(f"--shape {text} and its references do not fit in {memory >> 30} GiB of memory")
    return m, n, k
