"""What a profile shows of its communication groups: their ranks, and their links."""

from collections import defaultdict
from collections.abc import Mapping

from ....scheduler.trace.model import LinkUse
from .capture import Capture, Slice
from .collectives import group_of

_NAME_DIGITS = 3
"""A collective's name holds this many of the last digits of its group's id."""
_SET_UP_NS = 100_000
"""A collective may take this much longer than twice its transfer without having waited."""


class Groups:
    """The vendor's files number the ranks within each group. This finds them in the job."""

    def __init__(self, ranks: Mapping[int, Capture], members: Mapping[str, set[int]]) -> None:
        self._ranks = ranks
        self._members = members
        self._job_ranks = defaultdict[str, dict[int, int]](dict)
        for rank, capture in ranks.items():
            for group, number in capture.rank_in_group.items():
                self._job_ranks[group[-_NAME_DIGITS:]][number] = rank
        self._is_whole_job = len(members) == 1 and all(
            number == rank for known in self._job_ranks.values() for number, rank in known.items()
        )

    def job_rank(self, group: str, number: int | None) -> int | None:
        """Return a rank's number in the job, or None if the profile does not tell."""
        if number is None or self._is_whole_job:
            return number
        return self._job_ranks[group[-_NAME_DIGITS:]].get(number)

    def absent_wait(self, collective: Slice, ns: int) -> tuple[int, int | None]:
        """Return how long a collective waited for a rank that is not in the profile, and for which.

        `ns` is its time from the arrival of the last rank that is in the profile.
        """
        if collective.transfer_ns is None or ns <= 2 * collective.transfer_ns + _SET_UP_NS:
            return 0, None
        group = group_of(collective)
        rank = self.job_rank(group, collective.awaited_rank)
        return ns - collective.transfer_ns, None if rank in self._members[group] else rank

    def links(self) -> list[LinkUse]:
        sums = defaultdict[tuple[int, int | None, str, str, int | None], list[int]](
            lambda: [0, 0, 0]
        )
        for rank, capture in self._ranks.items():
            for each in capture.traffic:
                peer = self.job_rank(each.group, each.peer)
                others = self._members.get(each.group, set()) - {rank}
                if each.peer is None and len(others) == 1 and len(self._ranks) > 2:
                    [peer] = others
                total = sums[rank, peer, each.kind, each.group, each.step]
                total[0] += each.collectives
                total[1] += each.bytes
                total[2] += each.ns
        return [LinkUse(*key, *total) for key, total in sums.items()]
