"""The scheduler's note of one request, from its arrival to its end."""

from msgspec import Struct

from fairgate.admission.fairshare.accounts import OrgAccount, Path
from fairgate.admission.fairshare.messages import FIRST_BORROWER_PRIORITY, Ask


class Entry(Struct, eq=False, gc=False):
    """A request that waits or runs."""

    ask: Ask
    path: Path
    org: OrgAccount
    since: float
    waited: float = 0.0
    engine: str = ""  # its key in `Fleet.engines`
    placed: bool = False
    priority: int = 0  # as the engine was told; a promotion cannot change it
    own: int = 0  # how much of its weight is within its organisation's reservation
    answering: bool = False  # its client has had content
    flowing: bool | None = None  # whether its stream brings tokens; None until the first
    jumped_at: float | None = None  # when it passed the queue though it only partly fitted
    counted: bool = False  # not while it waits, nor while its engine is down

    @property
    def borrows(self) -> bool:
        """Whether it was sent as a borrower, and has not been wholly promoted since."""
        return self.priority >= FIRST_BORROWER_PRIORITY and self.own < self.ask.weight
