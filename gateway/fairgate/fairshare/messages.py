"""What goes into a pool's scheduler and what comes out. All of it can be serialised."""

from msgspec import Struct


class Ask(Struct, frozen=True, gc=False):
    id: str
    org: str
    team: str
    key: str
    batch: bool = False


class Grant(Struct, frozen=True, gc=False):
    id: str
    priority: int  # for vLLM: lower runs first
    borrowed: bool


class OrgState(Struct):
    org: str
    share: float
    reserved: int
    inflight: int
    borrowing: int
    usage: float
    level_fairshare: float | None  # None stands for infinity: nothing used yet
    rank: int


class PoolState(Struct):
    pool: str
    capacity: int
    inflight: int
    orgs: list[OrgState]
