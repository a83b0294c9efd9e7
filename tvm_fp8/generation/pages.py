"""Which pages of the cache are in use, and which still hold the start of an earlier sequence."""

import array
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from ..relax.packing import PAGE_TOKENS

PADDING_PAGE = 0  # for the rows that fill up a step
# The number of the pages before, and a page's own tokens. Numbers are never used again, unlike pages.
_Key = tuple[int, bytes]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _full_pages(tokens: Sequence[int]) -> Iterator[bytes]:
    """Each full page's tokens as bytes, which keep their hash. The GPU waits while they are looked up."""
    words = array.array("i", tokens)
    whole, size = words.tobytes(), PAGE_TOKENS * words.itemsize
    return (whole[end - size : end] for end in range(size, len(whole) + 1, size))


class Pages:
    """`kind` tells apart sequences whose equal tokens have different keys and values. It is 0 or 1."""

    def __init__(self, count: int = 0) -> None:
        self.count, self._numbers = 0, itertools.count(2)
        self._empty: list[int] = []
        self._users: dict[int, int] = {}
        self._known: dict[_Key, tuple[int, int]] = {}  # each with its page and its number
        self._keys: dict[int, _Key] = {}
        self._idle = OrderedDict[int, None]()  # known and unused, the oldest first
        self.grow(count)

    @property
    def in_use(self) -> int:
        return len(self._users)

    def grow(self, count: int) -> None:
        self._empty[:0] = range(count, self.count, -1)
        self.count = count

    def take(self, count: int, tokens: Sequence[int], kind: int) -> tuple[list[int], int] | None:
        """Pages for a sequence, and how many of `tokens` they hold already. None if there are too few."""
        pages, number = [], kind
        for own in _full_pages(tokens):
            if (number, own) not in self._known:
                break
            page, number = self._known[number, own]
            pages.append(page)
        held, spare = len(pages), self.count - self.in_use - sum(page in self._idle for page in pages)
        if count - held > spare:
            return None
        for page in pages:
            self._idle.pop(page, None)
        pages += [self._empty.pop() if self._empty else self._evict() for _ in range(count - held)]
        self._users.update({page: self._users.get(page, 0) + 1 for page in pages})
        return pages, held * PAGE_TOKENS

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._known[self._keys.pop(page)]
        return page

    def give_back(self, pages: Sequence[int], tokens: Sequence[int], kind: int) -> None:
        """`tokens` are those that the pages hold."""
        number = kind
        for page, own in zip(pages, _full_pages(tokens), strict=False):
            if (known := self._known.get(key := (number, own))) is None:
                if page in self._keys:
                    break
                known = self._known[key] = page, next(self._numbers)
                self._keys[page] = key
            number = known[1]
        for page in reversed(pages):  # so that a sequence's end is evicted before its start
            if others := self._users.pop(page) - 1:
                self._users[page] = others
            elif page in self._keys:
                self._idle[page] = None
            else:
                self._empty.append(page)
