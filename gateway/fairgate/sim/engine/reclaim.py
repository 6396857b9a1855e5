"""Which borrowers must pause so that a waiting owner can start.

Stock vLLM has no such rule; this is what Fairgate's scheduler class adds to it.
"""

from fairgate.sim.engine.blocks import BlockPool
from fairgate.sim.engine.sequence import Sequence

BORROWER_PRIORITY = 10  # lower numbers are within their share


def is_borrower(sequence: Sequence) -> bool:
    # By rank, which hides the priority when the priority policy is off.
    return sequence.rank[0] >= BORROWER_PRIORITY


def choose_victims(
    waiter: Sequence, running: list[Sequence], pool: BlockPool, slots: int
) -> list[Sequence]:
    """The worst borrowers that make room for `waiter`; none if no choice of them would."""

    def enough(victims: list[Sequence]) -> bool:
        return len(running) - len(victims) < slots and pool.fits(waiter, without=victims)

    if is_borrower(waiter):
        return []
    borrowers = sorted(filter(is_borrower, running), key=lambda each: each.rank, reverse=True)
    if not enough(borrowers):
        return []
    prefixes = (borrowers[:count] for count in range(1, len(borrowers) + 1))
    victims = next(filter(enough, prefixes), [])
    # A large victim can make the smaller ones before it needless. They would be let back in at
    # once, having lost their work for nothing.
    for candidate in reversed(victims[:-1]):
        others = [each for each in victims if each is not candidate]
        if enough(others):
            victims = others
    return victims
