"""Reading an ONNX file, and the files that hold its tensors."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors(each)


def _load_data(tensor: onnx.TensorProto, model: Path) -> None:
    """ONNX follows no link. In the Hub's cache, the model and its data are both links into one folder."""
    for entry in (each for each in tensor.external_data if each.key == "location"):
        path = (model.parent / entry.value).resolve()
        if not (path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent):
            raise ValueError(f"the data of {tensor.name!r}, {entry.value}, lies outside the model's folder")
        if not path.is_file():
            raise FileNotFoundError(f"{model} keeps {tensor.name!r} in {entry.value}, which is missing")
        entry.value = path.name
        load_external_data_for_tensor(tensor, str(path.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
        return
    raise ValueError(f"the data of {tensor.name!r} has no location")


def load_onnx(model: Any) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        if any(map(uses_external_data, _tensors(model))):
            raise ValueError("the model's external data is not loaded: pass the path of its file")
        return model
    path = Path(model).expanduser()
    try:
        loaded = onnx.load(path, load_external_data=False)
        for tensor in filter(uses_external_data, _tensors(loaded)):
            _load_data(tensor, path)
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"{os.fspath(model)} is damaged, or is no ONNX model: {error}") from error
    if not (loaded.graph.output and loaded.opset_import):
        raise ValueError(f"{os.fspath(model)} is cut short, or is no ONNX model")
    return loaded
