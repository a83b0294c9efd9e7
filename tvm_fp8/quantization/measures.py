"""How far one output of a quantized model is from the original's, in terms that suit that output.

Arrays stay in their own library, which `xp` is: NumPy, or torch, whose arrays may be on a GPU.
"""

import abc
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

Array = Any
Batch = Mapping[str, Any]

_CHUNK = 2**20  # elements that are widened to float64 at a time, since logits may fill gigabytes
_ORDERED_VALUES = 2048  # the order of each pair of these is compared


class Measure(abc.ABC):
    """It adds up over batches, and cuts each output into rows that count equally."""

    def __init__(self, name: str, xp: ModuleType) -> None:
        self.name, self.xp = name, xp
        self._seen: list[np.ndarray] = []

    @abc.abstractmethod
    def rows(self, output: Array, batch: Batch) -> Array:
        """A matrix, without what the batch's padding gave."""

    @abc.abstractmethod
    def _terms(self, before: Array, after: Array) -> Sequence[Array]:
        """What `figures` needs of these rows."""

    @abc.abstractmethod
    def figures(self) -> dict[str, float]: ...

    def add(self, before: Array, after: Array, batch: Batch) -> None:
        both = [self.rows(output, batch) for output in (before, after)]
        step = max(1, _CHUNK // max(1, both[0].shape[1]))
        for start in range(0, len(both[0]), step):
            wide = (self.xp.asarray(rows[start : start + step], dtype=self.xp.float64) for rows in both)
            self._seen.append(np.array([term.tolist() for term in self._terms(*wide)], float))

    def _all_terms(self) -> np.ndarray:
        if not self._seen:
            raise ValueError(f"on the calibration data, the output {self.name!r} is empty or all padding")
        return np.concatenate(self._seen, 1)

    def _real_tokens(self, output: Array, batch: Batch) -> Array | None:
        """The mask of the output's first two axes, if the batch has one."""
        is_decoded = "decoder_input_ids" in batch and not self.name.startswith("encoder")
        mask = batch.get("decoder_attention_mask" if is_decoded else "attention_mask")
        return mask != 0 if mask is not None and np.shape(mask) == tuple(output.shape[:2]) else None

    def _by_last_axis(self, output: Array, batch: Batch) -> Array:
        if output.ndim == 3 and (mask := self._real_tokens(output, batch)) is not None:
            return output[mask]
        return output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)


class Embeddings(Measure):
    """The cosine for each sample: of the mean over its tokens, or else of its whole output."""

    def rows(self, output: Array, batch: Batch) -> Array:
        if output.ndim == 3 and "input_ids" in batch:
            mask = self._real_tokens(output, batch)
            output = (output if mask is None else self.xp.where(mask[..., None], output, 0)).sum(1)
        return output.reshape(len(output) if output.ndim > 1 else 1, -1)

    def _terms(self, before: Array, after: Array) -> Sequence[Array]:
        return (before * after).sum(1), (before * before).sum(1), (after * after).sum(1)

    def figures(self) -> dict[str, float]:
        product, *squares = self._all_terms()
        norms = np.sqrt(squares[0] * squares[1])
        # A zero vector has no direction: it agrees with another, and with nothing else.
        cosines = np.divide(product, norms, out=(squares[0] == squares[1]).astype(float), where=norms != 0)
        return {
            "passages": len(cosines),
            "cosine_mean": float(cosines.mean()),
            "cosine_min": float(cosines.min()),
        }


class Classes(Measure):
    """The KL divergence between the two softmaxes. An image's classes are on its second axis."""

    def rows(self, output: Array, batch: Batch) -> Array:
        return self._by_last_axis(self.xp.moveaxis(output, 1, -1) if output.ndim == 4 else output, batch)

    def log_softmax(self, logits: Array) -> Array:
        shifted = logits - self.xp.amax(logits, 1)[:, None]
        return shifted - self.xp.log(self.xp.exp(shifted).sum(1))[:, None]

    def _terms(self, before: Array, after: Array) -> Sequence[Array]:
        return self._divergence(self.log_softmax(before), self.log_softmax(after))

    def _divergence(self, before: Array, after: Array) -> Sequence[Array]:
        """The KL divergence between log-probabilities, and whether the top class is the same."""
        # A class whose logit is minus infinity adds nothing, where plain arithmetic would give NaN.
        change = self.xp.where(before == -math.inf, 0, before) - self.xp.where(before == -math.inf, 0, after)
        return (self.xp.exp(before) * change).sum(1), before.argmax(1) == after.argmax(1)

    def figures(self) -> dict[str, float]:
        divergence, agreement = self._all_terms()
        return {
            "predictions": len(agreement),
            "top1_agreement": float(agreement.mean()),
            "kl_divergence": float(divergence.mean()),
        }


class Positions(Classes):
    """The start or the end of an answer: the classes are a passage's tokens."""

    def rows(self, output: Array, batch: Batch) -> Array:
        mask = self._real_tokens(output, batch)
        return output if mask is None else self.xp.where(mask, output, -math.inf)[mask.any(1)]


class NextTokens(Classes):
    """A language model's logits, whose right answers are in its input, so that it has a perplexity too."""

    def __init__(self, name: str, xp: ModuleType) -> None:
        super().__init__(name, xp)
        self._tokens, self._losses = 0, np.zeros(2)
        self._answers: list[int] = []

    def _real(self, batch: Batch) -> Array:
        return batch.get("attention_mask", self.xp.ones_like(batch["input_ids"])) != 0

    def _next(self, values: Array, batch: Batch) -> Array:
        """The values that belong to two real tokens in a row."""
        real = self._real(batch)
        return values[real[:, :-1] & real[:, 1:]]

    def rows(self, output: Array, batch: Batch) -> Array:
        return self._next(output[:, :-1], batch)

    def add(self, before: Array, after: Array, batch: Batch) -> None:
        self._tokens += int(self._real(batch).sum())
        self._answers = self._next(batch["input_ids"][:, 1:], batch).tolist()
        super().add(before, after, batch)

    def _terms(self, before: Array, after: Array) -> Sequence[Array]:
        """The rows come in order, so each chunk takes the next of the answers."""
        answers, self._answers = self._answers[: len(before)], self._answers[len(before) :]
        before, after = self.log_softmax(before), self.log_softmax(after)
        self._losses -= [float(each[list(range(len(answers))), answers].sum()) for each in (before, after)]
        return self._divergence(before, after)

    def figures(self) -> dict[str, float]:
        if not self._seen:
            raise ValueError("the data is too short: perplexity needs at least two tokens in a row")
        figures = super().figures()
        before, after = self._losses / figures.pop("predictions")
        return {
            "tokens": self._tokens,
            "perplexity_original": float(np.exp(before)),
            "perplexity_fp8": float(np.exp(after)),
            "perplexity_change": float(np.expm1(after - before)),
        } | figures


class Values(Measure):
    """Scores and regression targets. Each column's error is held against how much that column varies.

    An offset that all samples share says nothing about them, so it must not make the error look small.
    """

    def rows(self, output: Array, batch: Batch) -> Array:
        return self._by_last_axis(output, batch)

    def _terms(self, before: Array, after: Array) -> Sequence[Array]:
        return before, after

    def _all_terms(self) -> np.ndarray:
        if len({terms.shape[2] for terms in self._seen}) > 1:  # the last axis is a length, and no column
            self._seen = [terms.reshape(2, -1, 1) for terms in self._seen]
        return super()._all_terms()

    def spreads(self) -> np.ndarray:
        """Each column's standard deviation. For one that never varies, its magnitude or else 1 stands in."""
        before = self._all_terms()[0]
        return np.where(np.ptp(before, 0) != 0, before.std(0), np.where(before[0] != 0, abs(before[0]), 1))

    def figures(self) -> dict[str, float]:
        before, after = self._all_terms()
        figures = {
            "values": before.size,
            "error_over_spread": float(np.sqrt(np.mean(((after - before) / self.spreads()) ** 2))),
            "largest_difference": float(abs(after - before).max()),
        }
        if before.shape[1] == 1 and np.ptp(before[:_ORDERED_VALUES]):
            old, new = (
                np.sign(each - each.T) for each in (before[:_ORDERED_VALUES], after[:_ORDERED_VALUES])
            )
            figures["order_agreement"] = float((old == new)[old != 0].mean())
        return figures


class Labels(Measure):
    """Integers and booleans, which are the same or not."""

    def rows(self, output: Array, batch: Batch) -> Array:
        return output.reshape(-1, 1)

    def _terms(self, before: Array, after: Array) -> Sequence[Array]:
        return [(before == after)[:, 0]]

    def figures(self) -> dict[str, float]:
        (same,) = self._all_terms()
        return {"labels": len(same), "label_agreement": float(same.mean())}
