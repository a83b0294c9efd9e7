"""What quantization did to each matmul of a module."""

from dataclasses import dataclass

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text


@dataclass(frozen=True)
class Layer:
    name: str
    quantized: bool
    note: str  # what was done, or why not
    shape: tuple[int, int] | None = None  # (N, K) of the weight
    bytes_before: int = 0
    bytes_after: int = 0  # with the scales
    error: float | None = None  # |w - dequantized| / |w|, in the Frobenius norm


@dataclass(frozen=True)
class Report:
    layers: tuple[Layer, ...]

    @property
    def bytes_saved(self) -> int:
        return sum(layer.bytes_before - layer.bytes_after for layer in self.layers)

    def __rich__(self) -> Table:
        done = [layer for layer in self.layers if layer.quantized]
        numbers = (Column(title, justify="right", no_wrap=True) for title in ("N x K", "Saved", "Error"))
        table = Table(Column("Matmul", overflow="fold"), *numbers, "Done, or why not", box=None)
        table.caption = (
            f"{len(done)} of {len(self.layers)} matmuls quantized, {decimal(self.bytes_saved)} saved"
        )
        for layer in self.layers:
            table.add_row(
                Text(layer.name),
                " x ".join(map(str, layer.shape or ())),
                decimal(layer.bytes_before - layer.bytes_after) if layer.quantized else "",
                "" if layer.error is None else f"{layer.error:.2%}",
                Text(layer.note),
            )
        return table

    def __str__(self) -> str:
        console = Console(width=160, color_system=None)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())
