"""Finds the torch module that a user means, by name or folder, and inputs to trace it on."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from ...checkpoints.hub import Checkpoint, read_json
from ...runtime.tensors import wrap
from ...torch.checkpoint_reader import map_model
from ...torch.samples import max_length
from .original import Source

_BATCH, _LENGTH, _DECODER_LENGTH = 3, 7, 5
_TOKENS = ("batch", "length")
# A tokenizer or a processor may give these to a model that has no use for them.
_OPTIONAL = ("token_type_ids", "attention_mask", "pixel_mask")


def open_source(model: Any, examples: Any, revision: str | None = None) -> Source:
    tokenizer, processor = None, {}
    remappers: dict[int, Any] = {}
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint(model, revision)
        (model, remappers), tokenizer = map_model(checkpoint, reads_experts=False), checkpoint.tokenizer()
        if examples is None and model.main_input_name == "pixel_values":
            processor = read_json(path) if (path := checkpoint.file("preprocessor_config.json")) else {}
        if not any("pooler." in key for key in checkpoint.entries) and _has_weights(model, "pooler"):
            model.pooler = None  # which transformers has filled with random numbers
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            "model must be an ONNX file, a Hugging Face name or folder, or a torch module, "
            f"not {type(model).__name__}"
        )
    arguments = inspect.signature(model.forward).parameters
    source = Source(model, {}, tokenizer=tokenizer, remappers=remappers)
    if isinstance(model, transformers.PreTrainedModel):
        options = {"use_cache": False} if "use_cache" in arguments else {}
        ignored = tuple(name for name in _OPTIONAL if name not in arguments)
        source = dataclasses.replace(source, options=options, ignored=ignored)
    if examples is not None:
        return dataclasses.replace(source, examples=_named(examples, list(arguments)))

    kind, random = getattr(model, "main_input_name", None), torch.Generator().manual_seed(0)
    if kind == "input_ids":
        source = _with_text(source, random)
    elif kind == "pixel_values" and (size := _image_size(processor, model.config)):
        pixels = torch.randn(2, getattr(model.config, "num_channels", 3), *size, generator=random)
        source = dataclasses.replace(source, examples={kind: pixels})
    elif kind == "input_features" and model.config.model_type == "whisper":
        frames = 2 * model.config.max_source_positions
        features = torch.randn(2, model.config.num_mel_bins, frames, generator=random)
        ignored = (*source.ignored, "attention_mask")  # which it reads only in training
        source = dataclasses.replace(
            source, examples={kind: features}, axes={kind: ("batch",)}, ignored=ignored
        )
    else:
        raise ValueError(
            f"{type(model).__name__} is not a Hugging Face model of text or images, or Whisper, "
            "so its inputs are not known: pass example_inputs to compile_model"
        )
    return _with_decoder(source, random) if "decoder_input_ids" in arguments else source


def _has_weights(model: torch.nn.Module, child: str) -> bool:
    return any(name.startswith(f"{child}.") for name, _ in model.named_parameters())


def _image_size(processor: Mapping[str, Any], config: Any) -> list[int] | None:
    """The height and width that the processor gives, or else those that the model was made for."""
    crops = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = crops or (processor.get("do_resize", True) and processor.get("size"))
    if isinstance(size, Mapping):
        is_square = "crop_pct" in processor  # ConvNeXt's processor crops to its shortest edge
        size = (
            [size["height"], size["width"]] if "height" in size else is_square and size.get("shortest_edge")
        )
    size = size or getattr(config, "image_size", None)
    return torch.tensor(size).expand(2).tolist() if size else None


def _with_text(source: Source, random: torch.Generator) -> Source:
    model, defaults = source.module, {"attention_mask": 1}
    if "token_type_ids" not in source.ignored and getattr(model.config, "type_vocab_size", None):
        defaults["token_type_ids"] = 0
    longest = max_length(model, source.tokenizer)
    shape = (_BATCH, min(_LENGTH, longest or _LENGTH))
    ids = torch.randint(model.get_input_embeddings().num_embeddings, shape, generator=random)
    examples = {"input_ids": ids} | {name: torch.full(shape, value) for name, value in defaults.items()}
    examples["attention_mask"][1, max(shape[1] - 2, 1) :] = 0  # so that the import check sees padding
    axes = dict.fromkeys(examples, _TOKENS)
    return dataclasses.replace(source, examples=examples, defaults=defaults, max_length=longest, axes=axes)


def _with_decoder(source: Source, random: torch.Generator) -> Source:
    """By default the decoder takes its first step. BART's kind makes its input from the encoder's."""
    model, name = source.module, "decoder_input_ids"
    if "shift_tokens_right" in vars(inspect.getmodule(model)) and model.main_input_name == "input_ids":
        return source
    start = getattr(model.config, "decoder_start_token_id", None)
    batch = len(next(iter(source.examples.values())))
    ids = torch.randint(
        model.config.get_text_config(decoder=True).vocab_size, (batch, _DECODER_LENGTH), generator=random
    )
    return dataclasses.replace(
        source,
        examples={**source.examples, name: ids},
        defaults={**source.defaults, **({} if start is None else {name: start})},
        axes={**source.axes, name: ("batch", f"length of {name}")},
    )


def _named(examples: Any, arguments: list[str]) -> dict[str, torch.Tensor]:
    if not isinstance(examples, Mapping):
        positional = examples if isinstance(examples, list | tuple) else [examples]
        if len(positional) > len(arguments):
            raise TypeError(f"there are {len(positional)} example inputs, but forward takes {arguments}")
        examples = dict(zip(arguments, positional, strict=False))
    if not examples or not all(isinstance(example, torch.Tensor) for example in examples.values()):
        raise TypeError("example_inputs must be a torch tensor, or a tuple or dict of them")
    return {name: wrap(example, f"the example for {name}").value for name, example in examples.items()}
