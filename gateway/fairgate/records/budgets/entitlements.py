"""Who may charge a tag's budgets: organisations and teams, in one list for each tag.

Anyone may use a tag that has no budget. Once it has one, only the entitled carry it, and only
their use counts, also from before the budget was made.
"""

import logging
from collections.abc import Collection, Sequence
from time import time

from msgspec import Struct, json

from fairgate.infra.store import Database, Session
from fairgate.records.accounting.rollups import Totals, money, money_sql
from fairgate.records.audit.changes import change
from fairgate.records.budgets.definitions import Budget
from fairgate.wire.admin.budgets import NewBudget
from fairgate.wire.errors import ApiError, invalid, quoted

MAX_NAMED_IN_ERROR = 10

_HAS_BUDGET = "EXISTS (SELECT 1 FROM budgets b WHERE b.kind = 'tag' AND b.name = e.tag)"
_WITHOUT_LIST = (
    "SELECT DISTINCT name FROM budgets"
    " WHERE kind = 'tag' AND name NOT IN (SELECT tag FROM tag_entitlements)"
)
_KEYS_TAGS = (
    "SELECT DISTINCT t.org, k.tags FROM api_keys k JOIN teams t ON t.name = k.team"
    " WHERE k.tags <> '[]' AND k.revoked_ms IS NULL AND (k.expires_ms IS NULL OR k.expires_ms > $1)"
)
# `tag <> ''` lets both databases use the partial index.
_OF_TAGS = "FROM usage_days WHERE tag <> '' AND tag = ANY($1)"
_SPEND = (
    "SELECT tag, org, team, model, SUM(requests), SUM(prompt_tokens), SUM(completion_tokens),"
    f" {money_sql()} {_OF_TAGS} AND day_ms >= $2 GROUP BY tag, org, team, model"
)

log = logging.getLogger("fairgate")


class Entitled(Struct, frozen=True):
    orgs: tuple[str, ...] = ()
    teams: tuple[str, ...] = ()

    @property
    def is_nobody(self) -> bool:
        return not (self.orgs or self.teams)


def not_entitled(tag: str, team: str, param: str) -> ApiError:
    message = (
        f"The tag {quoted(tag)} has a budget that the team {quoted(team)} may not charge."
        " A proxy admin can add the team or its organisation to that budget."
    )
    return ApiError(403, "tag_not_entitled", message, param=param)


async def find_entitled(source: Database | Session, tags: Collection[str]) -> dict[str, Entitled]:
    """Returns the lists of those among `tags` that have a budget."""
    query = f"SELECT tag, orgs, teams FROM tag_entitlements e WHERE tag = ANY($1) AND {_HAS_BUDGET}"
    return {tag: decode(*lists) for tag, *lists in await source.fetch(query, sorted(tags))}


async def choose_entitled(session: Session, new: NewBudget) -> Entitled:
    """Returns those whom a tag's budget names, else the tag's list, else the tag's one user."""
    if new.orgs or new.teams:
        return Entitled(tuple(sorted(set(new.orgs))), tuple(sorted(set(new.teams))))
    if known := await find_entitled(session, [new.name]):
        return known[new.name]
    orgs = (await _using_orgs(session, [new.name]))[new.name]
    if len(orgs) > 1:
        raise invalid(
            "orgs",
            f"{len(orgs)} organisations use the tag {quoted(new.name)}, among them"
            f" {', '.join(orgs[:MAX_NAMED_IN_ERROR])}. Name those that may charge its budget.",
        )
    return Entitled(orgs)


async def save_entitled(session: Session, tag: str, entitled: Entitled) -> None:
    await session.execute(
        "INSERT INTO tag_entitlements (tag, orgs, teams) VALUES ($1, $2, $3)"
        " ON CONFLICT (tag) DO UPDATE SET orgs = excluded.orgs, teams = excluded.teams",
        *(tag, json.encode(entitled.orgs).decode(), json.encode(entitled.teams).decode()),
    )


async def drop_unused_list(session: Session, tag: str) -> None:
    """Deletes a tag's list if its last budget is gone."""
    query = f"DELETE FROM tag_entitlements AS e WHERE tag = $1 AND NOT {_HAS_BUDGET}"
    await session.execute(query, tag)


async def entitle_first(db: Database, actor: str, tag: str, org: str) -> None:
    """Entitles an organisation to a tag's budgets, if they name nobody yet."""
    async with change(db, actor=actor, action="budget.entitled", target=f"tag {tag}") as made:
        known = (await find_entitled(made.session, [tag])).get(tag)
        if known and known.is_nobody:
            made.before, made.after = known, Entitled((org,))
            await save_entitled(made.session, tag, made.after)


async def entitle_present_users(db: Database) -> None:
    """Gives each tag that has a budget and no list the organisations that use it."""
    async with change(db, actor="upgrade", action="budget.entitled", target="tags") as made:
        tags = [row[0] for row in await made.session.fetch(_WITHOUT_LIST)]
        made.before, made.after = {}, (users := await _using_orgs(made.session, tags))
        for tag, orgs in users.items():
            await save_entitled(made.session, tag, Entitled(orgs))
    for tag, orgs in users.items():
        log.warning(
            "the budget of tag %r can now be charged only by: %s; check that list",
            *(tag, ", ".join(orgs) or "nobody"),
        )


async def remove_team(session: Session, team: str) -> None:
    """Takes a team off every list."""
    for tag, *lists in await session.fetch("SELECT tag, orgs, teams FROM tag_entitlements"):
        if team in (known := decode(*lists)).teams:
            others = tuple(each for each in known.teams if each != team)
            await save_entitled(session, tag, Entitled(known.orgs, others))


async def entitled_totals(
    db: Database, budgets: Sequence[Budget], since_ms: int
) -> dict[tuple[str, str], Totals]:
    """Reads what the entitled have used since a midnight, by tag and model."""
    by_tag = {budget.name: budget for budget in budgets}
    sums: dict[tuple[str, str], list[int]] = {}
    for tag, org, team, model, *numbers in await db.poll(_SPEND, sorted(by_tag), since_ms):
        if by_tag[tag].admits(org, team):
            found = [*map(int, numbers[:3]), *money(numbers[3:])]
            so_far = sums.get((tag, model), [0] * len(found))
            sums[tag, model] = [a + b for a, b in zip(so_far, found, strict=True)]
    return {key: Totals(*each) for key, each in sums.items()}


def decode(orgs: str, teams: str) -> Entitled:
    return Entitled(tuple(json.decode(orgs)), tuple(json.decode(teams)))


async def _using_orgs(session: Session, tags: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Returns the organisations that have used each tag, or have a working key with it.

    On a gateway with one organisation, that one counts as using every tag.
    """
    every = await session.fetch("SELECT name FROM orgs WHERE disabled_ms IS NULL LIMIT 2")
    users: dict[str, set[str]] = {tag: set() for tag in tags}
    for tag, org in await session.fetch(f"SELECT DISTINCT tag, org {_OF_TAGS}", list(tags)):
        users[tag].add(org)
    for org, packed in await session.fetch(_KEYS_TAGS, int(time() * 1000)):
        for tag in users.keys() & json.decode(packed):
            users[tag].add(org)
    sole = every[0] if len(every) == 1 else ()
    return {tag: tuple(sorted(orgs or sole)) for tag, orgs in users.items()}
