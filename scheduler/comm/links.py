"""How collectives share links: a link carries one at a time, in the order of their starts."""

from collections.abc import Iterable


class Links:
    def __init__(self) -> None:
        self._free_ns: dict[tuple[int, int], int] = {}
        """When each link is free, by its card and its bit in `Cost.links`."""

    def reserve(self, claims: Iterable[tuple[int, int]], ready_ns: int, ns: int) -> int:
        """Hold links for `ns`, and return from when. A claim is a card and its `Cost.links`."""
        links = [
            (card, bit)
            for card, bits in claims
            for bit in range(bits.bit_length())
            if bits >> bit & 1
        ]
        start_ns = max([ready_ns, *(self._free_ns.get(link, 0) for link in links)])
        self._free_ns.update(dict.fromkeys(links, start_ns + ns))
        return start_ns
