"""The cache's pages: which are in use, which are free, and which are kept for their content."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page with a key may have several users. After the last, up to `max_kept` such pages stay.

    The lowest free page is always taken first. So however long a job runs, it touches no more
    pages than its peak use plus `max_kept`, and the rest of a CPU cache never becomes resident.
    """

    def __init__(self, num_pages: int, max_kept: int) -> None:
        self._max_kept = max_kept
        self._free = list(range(num_pages))
        self._users = [0] * num_pages
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._kept: OrderedDict[int, None] = OrderedDict()
        """Without a user, least recently used first."""

    @property
    def num_free(self) -> int:
        return len(self._free) + len(self._kept)

    def take(self) -> int:
        if not self._free:
            self._evict()
        page = heapq.heappop(self._free)
        self._users[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """The page is full, and will not be written again. Of two alike, the first is found."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Their pages, up to the first that is missing."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def share(self, page: int) -> None:
        self._kept.pop(page, None)
        self._users[page] += 1

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page not in self._keys:
            heapq.heappush(self._free, page)
            return
        self._kept[page] = None
        if len(self._kept) > self._max_kept:
            self._evict()

    def refresh(self, key: bytes) -> None:
        """Count as a use of the key's page."""
        if (page := self._by_key.get(key)) is not None and page in self._kept:
            self._kept.move_to_end(page)

    def _evict(self) -> None:
        page, _ = self._kept.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        heapq.heappush(self._free, page)
