"""Which pages are free, and which hold a prefix that other requests can share."""

from collections import Counter


class Pages:
    def __init__(self, count: int) -> None:
        self.free = list(range(count))
        self._users: Counter[int] = Counter()
        self._page_of: dict[tuple[int, ...], int] = {}  # by all the tokens up to the page's end
        self._prefix_of: dict[int, tuple[int, ...]] = {}

    def take(self) -> int:
        self._users[self.free[-1]] = 1
        return self.free.pop()

    def offer(self, page: int, prefix: list[int]) -> None:
        """Let others share a full page, for as long as any request holds it."""
        if self._page_of.setdefault(tuple(prefix), page) == page:
            self._prefix_of[page] = tuple(prefix)

    def share(self, prefix: list[int]) -> int | None:
        if (page := self._page_of.get(tuple(prefix))) is not None:
            self._users[page] += 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self.free.append(page)
            if page in self._prefix_of:
                del self._page_of[self._prefix_of.pop(page)]
