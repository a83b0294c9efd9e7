"""Finds the torch module that a user means: a Hugging Face name or folder, or the module itself."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from .torch_import import Source


def open_source(model: Any, examples: Any) -> Source:
    tokenizer = None
    if isinstance(model, str | os.PathLike):
        model, tokenizer = _from_hugging_face(os.fspath(model))
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a Hugging Face name or folder, or a torch module, not {type(model).__name__}"
        )
    arguments = inspect.signature(model.forward).parameters
    is_transformer = isinstance(model, transformers.PreTrainedModel)
    options = {"use_cache": False} if is_transformer and "use_cache" in arguments else {}
    if examples is not None:
        return Source(model, _named(examples, list(arguments)), options)
    if not is_transformer or model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(
            f"{type(model).__name__} is not a text encoder or decoder, so its inputs are not known: "
            "pass example_inputs to compile_model"
        )

    defaults = {"attention_mask": 1}
    if "token_type_ids" in arguments and getattr(model.config, "type_vocab_size", None):
        defaults["token_type_ids"] = 0
    limits = [
        getattr(model.config, "max_position_embeddings", None),
        getattr(tokenizer, "model_max_length", None),
    ]
    max_length = min((limit for limit in limits if limit and 0 < limit < 2**31), default=None)
    shape, vocabulary = (3, min(7, max_length or 7)), model.get_input_embeddings().num_embeddings
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    examples = {"input_ids": ids} | {name: torch.full(shape, value) for name, value in defaults.items()}
    return Source(model, examples, options, defaults, max_length, tokenizer)


def _named(examples: Any, arguments: list[str]) -> dict[str, torch.Tensor]:
    if not isinstance(examples, Mapping):
        positional = examples if isinstance(examples, list | tuple) else [examples]
        if len(positional) > len(arguments):
            raise TypeError(f"there are {len(positional)} example inputs, but forward takes {arguments}")
        examples = dict(zip(arguments, positional, strict=False))
    if not examples or not all(isinstance(example, torch.Tensor) for example in examples.values()):
        raise TypeError("example_inputs must be a torch tensor, or a tuple or dict of them")
    return dict(examples)


def _from_hugging_face(name: str) -> tuple[torch.nn.Module, Any]:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()
    if is_path and not Path(name).expanduser().joinpath("config.json").is_file():
        raise FileNotFoundError(f"{name} is not a Hugging Face model folder: it has no config.json")
    name = str(Path(name).expanduser()) if is_path else name
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized already: start from the float32, float16 or bfloat16 original")
        architecture = getattr(
            transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel
        )
        model, loading = architecture.from_pretrained(
            name,
            config=config,
            dtype="auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ValueError(
            f"cannot load the model {name!r}: {str(error).splitlines()[0]} "
            "(a model needs safetensors weights, and an architecture that transformers has built in)"
        ) from error
    # transformers would fill these with random numbers. The pooler is not part of the main output.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"the checkpoint of {name!r} lacks {len(missing)} weights, such as {missing[0]}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return model, None
    # For a folder with no tokenizer files, transformers makes one that knows only its special tokens.
    return model, tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
