"""The operators, one in each module. Those in `OPERATORS` are Relax operators too."""

from .append_heads import AppendHeads
from .attention import Attention
from .cast_rows import CastRows
from .convolution import Convolution
from .graph_operator import GraphOperator
from .grouped_linear import GroupedLinear
from .linear import Linear
from .quantize import Quantize
from .rotary import Rotary
from .routing import CombineRows, Route, TakeRows, TopK
from .store_heads import StoreHeads

OPERATORS: tuple[type[GraphOperator], ...] = (
    Quantize,
    Linear,
    Convolution,
    Attention,
    StoreHeads,
    AppendHeads,
    Rotary,
    CastRows,
    GroupedLinear,
    TopK,
    Route,
    TakeRows,
    CombineRows,
)
