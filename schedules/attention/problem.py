"""What the attention kernels compute."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...intrinsics.floats import LOG2_E
from ...numerics.formats import BUILT_IN, Format
from ...numerics.scaling import Encoding

MOST_WIDTH = 512
PAGE_MULTIPLE = 16  # of a page's tokens
# Below every logit, yet finite, so that a query that has seen no key subtracts no infinity from infinity.
NO_KEY_YET = -(2.0**100)


class View(NamedTuple):
    """A run of heads in a wider tensor, such as the output of a merged projection."""

    first_head: int
    all_heads: int


class BiasAxes(NamedTuple):
    """The axes that a bias has in full. It is broadcast along the others."""

    batch: bool
    heads: bool
    queries: bool


KEY_BIAS = BiasAxes(batch=True, heads=False, queries=False)


@dataclass(frozen=True)
class AttentionProblem:
    """The free sizes are the queries, the keys and the batch. Each of q, k and v is plain or has row scales
    or a tensor's scale.

    With `page_tokens`, k and v are pools of pages, as (pages, heads, tokens, width), and "table" lists each
    sequence's pages. The queries of all sequences then lie one after another, and "ends" is their cumulative
    count. The free sizes are all those queries, the table's columns, the batch, and the pool's pages.

    "bias" is float32, as (batch, heads, queries, keys), and is added to the logits after the softcap. Minus
    infinity hides a key, and finite values are at most 2^90 in magnitude. A `KEY_BIAS` may have "spans", as
    (batch, 2): it counts as zero below a sequence's first, and as minus infinity from its second on.
    """

    heads: int
    kv_heads: int
    width: int
    q: Encoding | str
    k: Encoding | str
    v: Encoding | str
    out_dtype: str
    scale: float
    causal: bool = False
    window: int | None = None  # which implies causal
    softcap: float | None = None
    sinks_dtype: str | None = None
    lengths_dtype: str | None = None
    page_tokens: int | None = None
    q_view: View | None = None
    k_view: View | None = None
    v_view: View | None = None
    bias: BiasAxes | None = None
    has_spans: bool = False

    def heads_of(self, name: str) -> int:
        return self.heads if name == "q" else self.kv_heads

    def view(self, name: str) -> View:
        """The view of q, k or v, even if that is a whole tensor."""
        return getattr(self, f"{name}_view") or View(0, self.heads_of(name))

    @property
    def group(self) -> int:
        """The query heads that share a head of k and v."""
        return self.heads // self.kv_heads

    @property
    def is_causal(self) -> bool:
        return self.causal or self.window is not None

    @property
    def encodings(self) -> dict[str, Encoding]:
        return {name: each for name in "qkv" if isinstance(each := getattr(self, name), Encoding)}

    def format(self, name: str) -> Format | None:
        """The format of q, k or v. None is float32."""
        held_as = getattr(self, name)
        return held_as.format if isinstance(held_as, Encoding) else BUILT_IN.get(held_as)

    def scaling(self, name: str) -> object:
        return self.encodings[name].scaling if name in self.encodings else None

    @property
    def logit_scale(self) -> float:
        """The factor from a product of q and k to a logit in base 2, or to a softcap's argument."""
        return float(np.float32(self.scale / self.softcap if self.softcap else self.scale * LOG2_E))

    @property
    def largest_logit(self) -> float:
        """The softcap in base 2, or 0 if there is none."""
        return float(np.float32((self.softcap or 0) * LOG2_E))
