"""Finds the torch module that a user means: a Hugging Face name or folder, or the module itself."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from ...checkpoints.hub import Checkpoint
from ...torch.checkpoint_reader import open_model
from ...torch.samples import max_length
from .export import Source


def open_source(model: Any, examples: Any, revision: str | None = None) -> Source:
    tokenizer = None
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint(model, revision)
        model, tokenizer = open_model(checkpoint), checkpoint.tokenizer()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            "model must be an ONNX file, a Hugging Face name or folder, or a torch module, "
            f"not {type(model).__name__}"
        )
    arguments = inspect.signature(model.forward).parameters
    is_transformer = isinstance(model, transformers.PreTrainedModel)
    options = {"use_cache": False} if is_transformer and "use_cache" in arguments else {}
    if examples is not None:
        return Source(model, _named(examples, list(arguments)), options, tokenizer=tokenizer)
    if is_transformer and model.main_input_name == "pixel_values" and hasattr(model.config, "image_size"):
        size = torch.tensor(model.config.image_size).expand(2).tolist()
        pixels = torch.randn(2, model.config.num_channels, *size, generator=torch.Generator().manual_seed(0))
        return Source(model, {"pixel_values": pixels}, options)
    if not is_transformer or model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(
            f"{type(model).__name__} is not a text or image encoder, or a text decoder, "
            "so its inputs are not known: pass example_inputs to compile_model"
        )

    defaults = {"attention_mask": 1}
    if "token_type_ids" in arguments and getattr(model.config, "type_vocab_size", None):
        defaults["token_type_ids"] = 0
    longest = max_length(model, tokenizer)
    shape, vocabulary = (3, min(7, longest or 7)), model.get_input_embeddings().num_embeddings
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    examples = {"input_ids": ids} | {name: torch.full(shape, value) for name, value in defaults.items()}
    return Source(model, examples, options, defaults, longest, tokenizer)


def _named(examples: Any, arguments: list[str]) -> dict[str, torch.Tensor]:
    if not isinstance(examples, Mapping):
        positional = examples if isinstance(examples, list | tuple) else [examples]
        if len(positional) > len(arguments):
            raise TypeError(f"there are {len(positional)} example inputs, but forward takes {arguments}")
        examples = dict(zip(arguments, positional, strict=False))
    if not examples or not all(isinstance(example, torch.Tensor) for example in examples.values()):
        raise TypeError("example_inputs must be a torch tensor, or a tuple or dict of them")
    return dict(examples)
