"""The running parts that admin routes act on."""

from collections.abc import Callable
from dataclasses import dataclass

from fairgate.accounting.ledger import Ledger
from fairgate.admission.leases import Admission
from fairgate.budgets.keeper import BudgetKeeper
from fairgate.config.schema import Config
from fairgate.identity.sessions import Sessions
from fairgate.store import Database
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.keys import Keys
from fairgate.upstreams.roster import UpstreamControl


@dataclass(frozen=True)
class Backend:
    config: Callable[[], Config]  # the current one, which a reload replaces
    db: Database
    ledger: Ledger
    admission: Admission
    authenticator: Authenticator
    keys: Keys
    budgets: BudgetKeeper
    upstreams: UpstreamControl
    sessions: Sessions
