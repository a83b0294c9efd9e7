"""A model's files apart from its weights, such as its tokenizer, processor and licence."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import filter_repo_objects

from .hub import CONFIG, INDEX, Checkpoint

_OTHER_WEIGHTS = "h5", "msgpack", "ot", "gguf", "tflite", "onnx", "onnx_data", "index.json"
_PICKLES_AND_CODE = "bin", "pt", "pth", "ckpt", "pkl", "py", "pyc"
_LEFT_OUT = [
    *(f"*.{suffix}" for suffix in _OTHER_WEIGHTS + _PICKLES_AND_CODE),
    *(f"{folder}/*" for folder in ("onnx", "openvino", "coreml", "original", "checkpoint-*")),
    *(".*", "*/.*", CONFIG, "hf_quant_config.json"),
]
# A folder may have weights of its own, as sentence-transformers' dense layer does.
_OWN_WEIGHTS = [f"{start}*.safetensors" for start in ("model", "consolidated")]


def side_files(checkpoint: Checkpoint) -> Iterator[tuple[Path, Path]]:
    """Each one's place within the model's folder, and its path."""
    left_out, folder = _LEFT_OUT + _OWN_WEIGHTS, checkpoint.config_path.parent
    if not checkpoint.is_folder:
        snapshot_download(checkpoint.name, revision=checkpoint.revision, ignore_patterns=left_out)
    shards = {entry.path for entry in checkpoint.entries.values()}
    other_models = {path.parent for path in folder.glob(f"*/**/{INDEX}")}  # such as an earlier output
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path not in shards)
    places = [path.relative_to(folder) for path in paths if other_models.isdisjoint(path.parents)]
    for place in filter_repo_objects(places, ignore_patterns=left_out):
        yield place, folder / place
