"""The files of a Hugging Face model, by name or folder. No pickle and no code from it is ever loaded."""

import contextlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open

from ..support.files import read_utf8

CONFIG, INDEX, WEIGHTS = "config.json", "model.safetensors.index.json", "model.safetensors"
TEXTS = ".json", ".jinja", ".txt"  # the suffixes of files that an editor may give a byte-order mark
PACKED = "F4_PACKED"
BLOCKS = "_blocks"  # ends the key of a packed stack of gpt-oss, whose model has it transposed
_READ_BY_TRANSFORMERS = (
    *(CONFIG, "generation_config.json", "chat_template.jinja", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
)
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NEEDS = "a model needs safetensors weights, and an architecture that transformers has built in"


class MissingWeights(ValueError):
    """The model has a weight that its checkpoint lacks."""


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it, or PACKED
    key: str  # in its file


def _with_usual_names(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Packed weights get the shape of their values, and the keys that an FP8 weight and its scales have."""
    for key, entry in list(entries.items()):
        prefix, _, part = key.rpartition(".")
        if entry.dtype != "U8":
            continue
        is_free = part == "weight" or (part == "weight_packed" and f"{prefix}.weight" not in entries)
        if is_free and len(entry.shape) > 1 and f"{prefix}.weight_scale" in entries:
            shape = *entry.shape[:-1], 2 * entry.shape[-1]
        elif (
            key.endswith(BLOCKS) and len(entry.shape) == 4 and f"{key.removesuffix(BLOCKS)}_scales" in entries
        ):
            prefix, shape = key.removesuffix(BLOCKS), (*entry.shape[:2], 2 * entry.shape[2] * entry.shape[3])
            entries[f"{prefix}.weight_scale"] = entries.pop(f"{prefix}_scales")
        else:
            continue
        entries[f"{prefix}.weight"] = entries.pop(key)._replace(shape=shape, dtype=PACKED)
    return entries


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_utf8(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Takes no memory, and its address tells which parameter transformers made of it."""
    return torch.zeros((), dtype=dtype).expand(shape)


class Checkpoint:
    def __init__(
        self, name: str | os.PathLike, revision: str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """`revision` is a branch, a tag or a commit on the Hub. `dtype` replaces the model's own."""
        name, self.revision, self._dtype = os.fspath(name), revision, dtype
        self.is_folder = name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()
        self.name = str(Path(name).expanduser()) if self.is_folder else name
        if revision is not None and not (isinstance(revision, str) and revision):
            raise TypeError(f"revision must name a branch, a tag or a commit, not {revision!r}")
        if revision and self.is_folder:
            raise ValueError(f"a revision goes with a name on the Hub, and {name} is taken for a folder")
        path = self.file(CONFIG)
        if path is None and not self.is_folder:
            raise self._cannot_load(f"its {CONFIG} is neither on the Hub, if that can be reached, nor cached")
        if path is None:
            raise FileNotFoundError(f"{name} is not a Hugging Face model folder: it has no {CONFIG}")
        self.config_path, self.config = path, read_json(path)
        self.entries = self._entries()

    def _cannot_load(self, reason: object) -> ValueError:
        which = f"{self.name!r} at the revision {self.revision!r}" if self.revision else repr(self.name)
        return ValueError(f"cannot load the model {which}: {str(reason).splitlines()[0]} ({_NEEDS})")

    def file(self, name: str) -> Path | None:
        if self.is_folder:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            if name == CONFIG:
                raise self._cannot_load(error) from error
            raise OSError(f"cannot fetch {name} of {self.name}: {str(error).splitlines()[0]}") from error

    def _entries(self) -> dict[str, Entry]:
        """Opens every shard, so that a damaged one is named before any work."""
        index = None if self.file(WEIGHTS) else self.file(INDEX)
        content = read_json(index) if index else {"weight_map": {}}
        places, self.is_ours = content.get("weight_map"), "tvm_fp8" in (content.get("metadata") or {})
        if not isinstance(places, dict) or not all(Path(str(each)).name == each for each in places.values()):
            raise ValueError(f"{index} must have a weight_map from tensors to the files beside it")
        entries: dict[str, Entry] = {}
        for shard in sorted(set(places.values())) or [WEIGHTS]:
            path = self.file(shard)
            if path is None:
                raise self._cannot_load(f"it has no {shard}")
            try:
                with safe_open(path, "pt") as file:
                    slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                    entries |= {
                        key: Entry(path, tuple(each.get_shape()), each.get_dtype(), key)
                        for key, each in slices.items()
                        if places.get(key, shard) == shard
                    }
            except SafetensorError as error:
                raise ValueError(f"{path} is cut short or damaged: {error}") from error
        if absent := sorted(places.keys() - entries.keys()):
            raise ValueError(f"{index} lists {absent[0]}, but {places[absent[0]]} does not hold it")
        return _with_usual_names(entries)

    def read(self, key: str) -> torch.Tensor:
        """The file is opened anew, so that its pages leave memory with the tensor."""
        with safe_open((entry := self.entries[key]).path, "pt") as file:
            tensor = file.get_tensor(entry.key)
        return tensor.flatten(len(entry.shape) - 1) if entry.dtype == PACKED else tensor

    @property
    def dtype(self) -> torch.dtype:
        named = getattr(torch, str(self.config.get("dtype") or self.config.get("torch_dtype")), None)
        stored = (_FLOATS[each.dtype] for each in self.entries.values() if each.dtype in _FLOATS)
        return self._dtype or (named if named in _FLOATS.values() else next(stored, torch.float32))

    @contextlib.contextmanager
    def _with_clean_texts(self) -> Iterator[str]:
        """transformers refuses a file with a byte-order mark."""
        if not self.is_folder:
            yield self.name
            return
        with tempfile.TemporaryDirectory() as folder:
            for path in Path(self.name).absolute().iterdir():
                if path.name in _READ_BY_TRANSFORMERS:
                    Path(folder, path.name).write_text(read_utf8(path), "utf-8")
                else:
                    Path(folder, path.name).symlink_to(path)
            yield folder

    def _architecture(self, config: Any) -> Any:
        """The class that the config names, or else the one that the auto class for its task gives."""
        named = (config.architectures or [""])[0]
        if found := getattr(transformers, named, None):
            return found
        task = "CausalLM" if named.endswith("LMHeadModel") else named.rpartition("For")[2] * ("For" in named)
        if not named or task == "ConditionalGeneration":
            base = transformers.MODEL_MAPPING[type(config)].base_model_prefix
            has_head = any(key.startswith((f"{base}.", "lm_head.")) for key in self.entries)
            tasks = ("Seq2SeqLM", "ImageTextToText", "MaskedLM", "CausalLM") if has_head else ()
            task = next((each for each in tasks if type(config) in _classes_for(each)), "")
        return (transformers.MODEL_MAPPING if (classes := _classes_for(task)) is None else classes)[
            type(config)
        ]

    def model(self, tensors: Mapping[str, torch.Tensor], **options: Any) -> torch.nn.Module:
        """The architecture around these tensors. `options` are arguments of `from_pretrained`."""
        with self._with_clean_texts() as source, _quietly():
            try:
                config = transformers.AutoConfig.from_pretrained(
                    source, revision=self.revision, trust_remote_code=False
                )
                for each in (config, config.get_text_config(decoder=True)):
                    vars(each).pop("quantization_config", None)
                model, loading = self._architecture(config).from_pretrained(
                    None,
                    config=config,
                    state_dict=dict(tensors),
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    **{"dtype": self.dtype} | options,
                )
                if model.can_generate() and self.file("generation_config.json"):
                    model.generation_config = transformers.GenerationConfig.from_pretrained(
                        source, revision=self.revision or "main"
                    )
            except Exception as error:  # a config's own checks raise errors of their own kinds
                reason = f"{type(error).__name__}: {' '.join(str(error).split())}".replace(source, self.name)
                raise self._cannot_load(f"with its {CONFIG}, transformers raises {reason[:300]}") from error
        # transformers would fill these with random numbers. The pooler is not part of the main output.
        if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
            raise MissingWeights(
                f"the checkpoint of {self.name!r} lacks {len(missing)} weights, such as {missing[0]}"
            )
        for key, stored, wanted in sorted(loading["mismatched_keys"]):
            raise ValueError(
                f"{key} has the shape {tuple(stored)}, but {self.config_path} gives {tuple(wanted)}"
            )
        if type(model).__name__ not in (model.config.architectures or ()) and loading["unexpected_keys"]:
            dropped, kind = min(loading["unexpected_keys"]), type(model).__name__
            warnings.warn(f"{self.name} is opened as a {kind}, which has no use for {dropped}", stacklevel=1)
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def tokenizer(self) -> Any:
        with self._with_clean_texts() as source:
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    source, revision=self.revision, trust_remote_code=False
                )
            except (OSError, ValueError, TypeError, KeyError) as error:
                if self.file("tokenizer_config.json"):
                    reason = str(error).splitlines()[0]
                    warnings.warn(f"the tokenizer of {self.name} cannot be loaded: {reason}", stacklevel=1)
                return None
        # For a folder with no tokenizer files, transformers makes one that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def _classes_for(task: str) -> Any:
    """A task's model classes, by their configs' classes.

    `task` ends an auto class's name, as "CausalLM" does.
    """
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", task.replace("Seq2Seq", "SeqToSeqCausal")).upper()
    return getattr(transformers, f"MODEL_FOR_{name}_MAPPING", None) if task else None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences transformers' messages about keys, for which we raise errors instead."""
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
