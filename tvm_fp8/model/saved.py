"""The folder of a saved model. docs/stored-formats.md describes the format.

The graph and the weights are named after their contents and the manifest is written last, so
a save that fails or is killed leaves the model that was there before.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import tvm
import tvm_ffi
from rich.filesize import decimal
from tvm import ir, relax
from tvm.runtime import Device

from ..importers import guards
from ..importers.decoder import Decoder
from ..importers.signature import Input, Signature
from ..quantization.precision import check_dtype
from ..quantization.report import Report
from ..runtime.memory import total_bytes
from ..support.files import check_folder, locked, read_utf8, write_atomically, written_on_exit
from . import weights_file
from .program import Program

if TYPE_CHECKING:
    from .manifest import Manifest, Part

FORMAT, VERSION = "tvm_fp8.model", 3

_MANIFEST, _TOKENIZER = "manifest.json", "tokenizer.json"
_OUR_FILE = re.compile(r"(graph|weights)-[0-9a-f]{16}\.(json|safetensors)")
_LEFT_BY_A_KILL = re.compile(
    rf"\.({_OUR_FILE.pattern}|(manifest|tokenizer)\.json)\.([0-9a-f]{{32}}\.partial|earlier)"
)
_MOST_TEXT_BYTES = 256_000_000  # of a manifest or a tokenizer
_MORE_OF_A_REPORT = "attention", "dtype", "dtype_reason", "other_weights"
_CALLS_OUT = re.compile(r"call_|invoke_|closure|\.(vm|builtin|memory)\.|print|assert")


def holds_a_model(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file()


def check_destination(folder: Path) -> None:
    """Refuses a place where saving would fail, or would overwrite something else."""
    check_folder(folder)
    if not folder.exists():
        return
    if (folder / _MANIFEST).exists():
        _read_manifest(folder)
    elif any(not (path.name.startswith(".") or _OUR_FILE.fullmatch(path.name)) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files and no saved model: choose a new or empty folder")


def _check_graph(graph: object) -> None:
    """A graph holds plain tensor operators, under plain names: it can neither call nor inject code."""

    def check(node: ir.Expr) -> None:
        if isinstance(node, ir.Var | ir.GlobalVar):
            name = node.name if isinstance(node, ir.Var) else node.name_hint
            if not re.fullmatch(r"\w+", str(name), re.ASCII):
                raise ValueError(f"the graph has a variable called {name!r}")
        elif isinstance(node, ir.Call):
            name = node.op.name if isinstance(node.op, ir.Op) else "a function"
            if not name.startswith("relax.") or _CALLS_OUT.search(name):
                raise ValueError(f"the graph calls {name}, which is not a plain tensor operator")

    if (
        not isinstance(graph, ir.IRModule)
        or graph.attrs
        or [v.name_hint for v in graph.functions] != ["main"]
    ):
        raise ValueError("the graph is not a single Relax function called main")
    if not isinstance(graph["main"], relax.Function) or set(graph["main"].attrs.keys()) != {"global_symbol"}:
        raise ValueError("the graph is not a single Relax function called main")
    tvm_ffi.structural_walk(graph["main"], ((ir.Var, ir.GlobalVar, ir.Call), check))


def _write_part(
    folder: Path, stem: str, suffix: str, pieces: Callable[[], Iterable[bytes]]
) -> dict[str, str]:
    digest = hashlib.sha256()
    for piece in pieces():
        digest.update(piece)
    checksum = digest.hexdigest()
    name = f"{stem}-{checksum[:16]}.{suffix}"
    write_atomically(folder / name, pieces())
    return {"file": name, "sha256": checksum}


def save(program: Program, folder: Path) -> None:
    check_destination(folder)
    _check_graph(program.graph)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, "save"):
        _write(program, folder)


def _write(program: Program, folder: Path) -> None:
    graph = tvm.ir.save_json(program.graph).encode()
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "graph": _write_part(folder, "graph", "json", lambda: [graph]),
        "weights": _write_part(
            folder, "weights", "safetensors", lambda: weights_file.pieces(program.weights)
        ),
        **dataclasses.asdict(program.signature),
        "report": [dataclasses.asdict(layer) for layer in program.report.layers],
        "quality": dict(program.report.quality),
        **{name: getattr(program.report, name) for name in _MORE_OF_A_REPORT},
        "arch": program.arch,
        "decoder": program.decoder and dataclasses.asdict(program.decoder),
    }
    with contextlib.ExitStack() as renames:  # the last comes first
        tokenizer, text = folder / _TOKENIZER, (program.tokenizer or "").encode()
        if text:
            renames.enter_context(written_on_exit(tokenizer, text))
        renames.enter_context(written_on_exit(folder / _MANIFEST, json.dumps(manifest, indent=1).encode()))
        if text and tokenizer.exists() and tokenizer.read_bytes() != text:
            tokenizer.replace(folder / f".{_TOKENIZER}.earlier")  # a kill must not pair it with this model
    in_use = manifest["graph"]["file"], manifest["weights"]["file"]
    for path in folder.iterdir():
        if path.name not in in_use and (
            _OUR_FILE.fullmatch(path.name) or _LEFT_BY_A_KILL.fullmatch(path.name)
        ):
            path.unlink()


def _not_oversized(path: Path, limit: int = _MOST_TEXT_BYTES) -> Path:
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} has {decimal(size)}, and the limit is {decimal(limit)}")
    return path


def _check_graph_size(path: Path) -> None:
    """Its constants may be of any size, but the host must hold it both as bytes and as text."""
    _not_oversized(path, total_bytes(tvm.cpu()) // 2)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / _MANIFEST
    if not path.is_file():
        problem = f"has no {_MANIFEST}" if folder.is_dir() else "is not a folder"
        raise FileNotFoundError(
            f"{folder} {problem}: make a saved model with `tvm-fp8 compile MODEL -o FOLDER`"
        )
    text = _not_oversized(path).read_bytes()
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not the manifest of a tvm_fp8 model")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {manifest.get('version')!r}, and this release reads up to {VERSION}: "
            "upgrade tvm-fp8"
        )
    return manifest


@contextlib.contextmanager
def _opened_part(folder: Path, part: "Part", check_size: Callable[[Path], object]) -> Iterator[BinaryIO]:
    """The size is checked first, since the checksum of a huge file would take minutes."""
    if not _OUR_FILE.fullmatch(part.file):
        raise ValueError(f"{folder / _MANIFEST} names the file {part.file!r}, which no saved model has")
    check_size(folder / part.file)
    with (folder / part.file).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != part.sha256:
            raise ValueError(f"{file.name} is cut short or changed: its checksum is not the manifest's")
        file.seek(0)
        yield file


def _check_inputs(inputs: tuple[Input, ...], main: relax.Function) -> None:
    """The manifest has no checksum, so it is held against the graph, which has one."""
    for spec, param in zip(inputs, main.params, strict=False):
        if (spec.dtype, len(spec.shape)) != (str(param.ty.dtype), param.ty.ndim):
            raise TypeError(f"its input {spec.name} is not that of the graph")


def _read_signature(manifest: "Manifest", main: relax.Function) -> Signature:
    from .manifest import Manifest3

    _check_inputs(inputs := manifest.inputs, main)
    sizes = {size for spec in inputs for size in spec.shape if isinstance(size, str)}
    bounds = {size: manifest.bounds[size] for size in sorted(sizes)}
    if not isinstance(manifest, Manifest3):
        return Signature(inputs, bounds)
    conditions = tuple(map(guards.from_json, manifest.guards))
    if not all(guards.sizes_in(guard) <= sizes for guard in conditions):
        raise TypeError("a guard names a size that no input has")
    results = len(main.ret_ty.fields) if isinstance(main.ret_ty, ir.TupleType) else 1
    if results != len(manifest.outputs) + bool(manifest.checks):
        raise TypeError("its outputs and checks are not those of the graph")
    return Signature(inputs, bounds, manifest.outputs, conditions, manifest.checks, manifest.ignored)


def load(folder: Path, device: Device | None = None) -> Program:
    """The weights go to `device`, or else to the host."""
    from .manifest import validated  # pydantic is slow to import, and only loading needs it

    fields, place = _read_manifest(folder), device or tvm.cpu()
    try:
        manifest = validated(fields, folder / _MANIFEST)
        check_dtype(manifest.dtype)
        with _opened_part(folder, manifest.graph, _check_graph_size) as file:
            graph = tvm.ir.load_json(file.read().decode())
        _check_graph(graph)
        signature = _read_signature(manifest, graph["main"])
        names = [str(param.name) for param in list(graph["main"].params)[len(signature.inputs) :]]
        with _opened_part(
            folder, manifest.weights, lambda path: weights_file.check_size(path, place)
        ) as file:
            weights = weights_file.read(file, names, place)
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"{folder / _MANIFEST} is damaged: {type(error).__name__}: {error}") from error
    report = Report(
        manifest.report, manifest.quality, **{name: getattr(manifest, name) for name in _MORE_OF_A_REPORT}
    )
    tokenizer = read_utf8(_not_oversized(folder / _TOKENIZER)) if (folder / _TOKENIZER).is_file() else None
    decoder = Decoder(**dict(manifest.decoder)) if manifest.decoder else None
    return Program(graph, weights, signature, report, tokenizer, manifest.arch, decoder)
