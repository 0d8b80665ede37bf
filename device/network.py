"""The time that a collective takes, and the links that it holds.

The cards of a server form a mesh: each has an HCCS link to every other, and uses them all at once.
On a chip with `link_is_switched`, a card has one link to a switch instead, which its peers share.
Each card also has a RoCE port, over which it reaches the cards of other servers.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from .chip import Chip
from .cost import Cost

Kind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all", "gather",
    "scatter", "barrier", "send", "recv",
]  # fmt: skip

# The bits of `Cost.links`. In a mesh, the HCCS links follow RoCE, in the order of the peers.
_ROCE_OUT = 1
_ROCE_IN = 2
_SWITCH_OUT = 4
_SWITCH_IN = 8
_HCCS_BITS = 60


class Network:
    """The links between the ranks of one communicator. `cards` has the card of each rank.

    Cards are numbered across the cluster, so that `card // chip.server_cards` is the server.
    """

    def __init__(self, chip: Chip, cards: Sequence[int]) -> None:
        self._chip = chip
        self.cards = cards
        self._servers = [card // chip.server_cards for card in cards]
        self._ranks_in = Counter(self._servers)
        self._mesh_size = max(self._ranks_in.values())
        self._mesh_links = Counter[int]()
        for card, server in zip(cards, self._servers, strict=True):
            self._mesh_links[server] |= self._link_to(card)

    def collective(self, kind: Kind, rank: int, nbytes: int) -> Cost:
        """The cost of a collective whose whole tensor, with every rank's share, has `nbytes`."""
        chip, ranks = self._chip, len(self.cards)
        if kind in ("all_to_all", "gather", "scatter"):
            each = nbytes // ranks
            inside = each * self._local_peers(rank)
            return self.exchange(rank, each, inside, each * self._remote_ranks(rank))
        # An all-reduce is a reduce-scatter and then an all-gather. So is a reduce, and a broadcast
        # is a scatter and then an all-gather.
        gather, reduce = chip.gather_share, chip.reduce_share
        shares = {"all_gather": [gather], "reduce_scatter": [reduce], "broadcast": [gather] * 2}
        phases = shares.get(kind, [reduce, gather])
        servers, part = len(self._ranks_in), nbytes / self._mesh_size
        on_a_link = part * (self._mesh_size - 1) if chip.link_is_switched else part
        inside_ns = sum(on_a_link / (chip.link_gb_s * share) for share in phases)
        if self._mesh_size == 1:
            inside_ns = 0
        across_ns = len(phases) * part * (servers - 1) / servers / chip.roce_gb_s
        moving_ns = inside_ns + across_ns
        least_part = (
            chip.pipelined_gather_bytes if len(phases) == 1 else chip.pipelined_reduce_bytes
        )
        if part >= least_part:  # Only the first piece of the shorter level is not hidden.
            moving_ns = max(inside_ns, across_ns) + min(inside_ns, across_ns) / servers
        moved = len(phases) * nbytes * (ranks - 1) // ranks
        return self._cost(self._start_ns(len(phases)), moving_ns, moved, self._links_of(rank))

    def exchange(
        self, rank: int, largest_inside: int, total_inside: int, total_across: int
    ) -> Cost:
        """The cost for a rank that sends to its peers directly, as in an all-to-all.

        `largest_inside` is the most bytes for one peer in its server, and `total_inside` is the
        bytes for all of those. `total_across` is the bytes for all the peers in other servers.
        """
        chip, peers_inside = self._chip, self._local_peers(rank)
        on_a_link = total_inside if chip.link_is_switched else largest_inside
        inside_ns = on_a_link / (chip.link_gb_s * chip.gather_share) if peers_inside else 0
        moving_ns = max(inside_ns, total_across / chip.roce_gb_s)
        moved = (on_a_link if chip.link_is_switched else on_a_link * peers_inside) + total_across
        return self._cost(self._start_ns(phases=1), moving_ns, moved, self._links_of(rank))

    def uneven_exchange(self, rank: int, bytes_for_peers: Sequence[int]) -> Cost:
        inside, across = [0], 0
        for peer, nbytes in enumerate(bytes_for_peers):
            if self._servers[peer] != self._servers[rank]:
                across += nbytes
            elif peer != rank:
                inside.append(nbytes)
        return self.exchange(rank, max(inside), sum(inside), across)

    def transfer(self, kind: Kind, rank: int, peer: int, nbytes: int) -> Cost:
        """The cost of a send or a receive. In a mesh, it holds both directions of its link."""
        chip = self._chip
        if self._servers[rank] != self._servers[peer]:
            port = _ROCE_OUT if kind == "send" else _ROCE_IN
            return self._cost(chip.roce_step_ns, nbytes / chip.roce_gb_s, nbytes, port)
        start_ns = chip.collective_start_ns + chip.collective_step_ns
        if chip.link_is_switched:
            link = _SWITCH_OUT if kind == "send" else _SWITCH_IN
        else:
            link = self._link_to(self.cards[peer])
        return self._cost(start_ns, nbytes / chip.link_gb_s, nbytes, link)

    def _start_ns(self, phases: int) -> float:
        """Between servers, the vendor's halving and doubling takes a step for each doubling."""
        chip = self._chip
        if len(self.cards) == 1:
            return 0
        inside_ns = chip.collective_start_ns + chip.collective_step_ns * math.log2(self._mesh_size)
        return inside_ns + phases * math.ceil(math.log2(len(self._ranks_in))) * chip.roce_step_ns

    def _local_peers(self, rank: int) -> int:
        return self._ranks_in[self._servers[rank]] - 1

    def _remote_ranks(self, rank: int) -> int:
        return len(self.cards) - self._ranks_in[self._servers[rank]]

    def _link_to(self, card: int) -> int:
        return 4 << card % self._chip.server_cards % _HCCS_BITS

    def _links_of(self, rank: int) -> int:
        if self._chip.link_is_switched:
            inside = _SWITCH_OUT | _SWITCH_IN if self._local_peers(rank) else 0
        else:
            inside = self._mesh_links[self._servers[rank]] & ~self._link_to(self.cards[rank])
        return inside | _ROCE_OUT | _ROCE_IN if self._remote_ranks(rank) else inside

    def _cost(self, start_ns: float, moving_ns: float, moved: int, links: int) -> Cost:
        """A collective that is mostly its fixed cost fits between the packets of any other."""
        held = links if moving_ns > start_ns else 0
        return Cost(round(start_ns + moving_ns), "modelled", copied_bytes=moved, links=held)
