"""A reference-counted pool with an LRU cache. Its places are KV pages, states, slots or a table's rows."""

from collections import OrderedDict


class Pool:
    """A place with a name stays findable after its last holder leaves, until `take` reuses it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._spare: OrderedDict[int, None] = OrderedDict()  # named but not held, least recently used first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._spare)

    @property
    def used(self) -> int:
        return self.size - self.free

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def place_of(self, name: bytes) -> int:
        return self._by_name[name]

    def is_named(self, place: int) -> bool:
        return place in self._names

    def is_held(self, place: int) -> bool:
        return self._holders[place] > 0

    def take(self) -> int:
        """Hold a place whose content may be overwritten."""
        if self._blank:
            place = self._blank.pop()
        else:
            place, _ = self._spare.popitem(last=False)
            del self._by_name[self._names.pop(place)]
        self._holders[place] = 1
        return place

    def hold(self, name: bytes) -> tuple[int, bool]:
        """The place with this name, and whether it is new, so that its content is still to be written."""
        if (place := self.find(name)) is not None:
            self.share(place)
            return place, False
        self.name(place := self.take(), name)
        return place, True

    def share(self, place: int) -> None:
        self._spare.pop(place, None)
        self._holders[place] += 1

    def name(self, place: int, name: bytes) -> None:
        """Make a place findable. Its content must not change afterwards. A name in use is not moved."""
        if self._by_name.setdefault(name, place) == place:
            self._names[place] = name

    def demote(self, place: int) -> None:
        """If nobody holds it, make it the next to be evicted."""
        if place in self._spare:
            self._spare.move_to_end(place, last=False)

    def release(self, place: int) -> None:
        self._holders[place] -= 1
        if self._holders[place]:
            return
        if place in self._names:
            self._spare[place] = None
        else:
            self._blank.append(place)
