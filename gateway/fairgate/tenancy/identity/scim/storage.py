"""scim2-server's storage interface on the gateway's store.

It runs on SCIM's thread, and sends each query to the event loop. Filters and patches are inspected
first, so that only the rows that they can concern are loaded.
"""

import asyncio
import re
from collections.abc import Collection, Coroutine, Iterator
from time import monotonic
from typing import Any, TypeVar

import msgspec
from scim2_models import (
    PatchOp,
    Resource,
    ResourceType,
    ResponseParameters,
    ScimFilter,
    ScimProvider,
    SearchRequest,
)
from scim2_models.path import CompareOperator, Comparison, LogicalExpr, LogicalOperator
from scim2_server.storage import ScimStorage, SearchPage

from fairgate.infra.store import storable
from fairgate.tenancy.identity.scim import rows
from fairgate.tenancy.identity.scim.entitlements import name_key
from fairgate.tenancy.identity.scim.rows import Stored
from fairgate.tenancy.identity.scim.writer import Pushed, Writer
from fairgate.tenancy.rows import Where, moment
from fairgate.wire.errors import ApiError

_AND = LogicalOperator.and_
_NAMES = {"username": "User", "displayname": "Group"}
_ID = re.compile(r"[0-9a-f-]{36}")
_ONE_MEMBER = re.compile(rf'(?i:members\[value eq) "({_ID.pattern})"\]')
_PLAIN = frozenset({"id", "displayname", "externalid"})

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 64 * 1024
MAX_NAME_CHARS = 256  # of a group's name, an external id and a member's id
ROWS_PER_READ = 500

# What a gateway user's name may hold, and what else Entra ID allows in one.
_USER_NAME = re.compile(r"[\w.@+'#!^~-]{1,128}")
_NOT_KEPT = {"id", "meta", "password", "members", "groups"}


class Storage(ScimStorage):
    """The storage for one request, which fails once `deadline` has passed."""

    def __init__(
        self,
        provider: ScimProvider,
        writer: Writer,
        loop: asyncio.AbstractEventLoop,
        deadline: float,
    ) -> None:
        # While this is set, a group is read and written as if it had no other members.
        self.among: Collection[str] | None = None
        self.deadline = deadline
        self._provider = provider
        self._writer = writer
        self._db = writer.db
        self._loop = loop

    def get(
        self,
        resource_type: ResourceType,
        resource_id: str,
        *,
        response_parameters: ResponseParameters[Any] | None = None,
    ) -> Resource[Any]:
        stored = self._wait(rows.get(self._db, str(resource_type.name), resource_id))
        return self._resources([stored], members=shows_members(response_parameters))[0]

    def search(
        self,
        resource_types: list[ResourceType],
        search_request: SearchRequest[Any],
        *,
        position: Any = None,
    ) -> SearchPage:
        kinds, where = [str(each.name) for each in resource_types], Where()
        where.add(where.among("kind", kinds))
        wanted, order = search_request.filter, search_request.sort_by
        start, size = min(search_request.start_index_0 or 0, 2**31), search_request.count or 0
        members = shows_members(search_request) or "members" in f"{wanted} {order}".lower()
        if wanted is None and order is None:
            page = self._wait(rows.select(self._db, where, start, max(size, 0)))
            total = self._wait(rows.count(self._db, where))
            return SearchPage(total, self._resources(page, members=members))
        if wanted is not None:
            narrow(where, kinds, wanted)
        # Only what orders them is kept: whole resources would take far more memory.
        found = [
            (search_request.sort_value(resource), stored)
            for stored, resource in self._scan(where, members=members)
            if wanted is None or wanted.match(resource)
        ]
        if order is not None:
            descending = search_request.sort_order == SearchRequest.SortOrder.descending
            found.sort(key=lambda pair: (pair[0] is None, pair[0]), reverse=descending)
        page = [stored for _, stored in found[start : start + size]]
        return SearchPage(len(found), self._resources(page, members=members))

    def create(self, resource_type: ResourceType, resource: Resource[Any]) -> Resource[Any]:
        return self._save(resource_type, resource, None, None)

    def update(
        self,
        resource_type: ResourceType,
        resource: Resource[Any],
        *,
        expected_version: str | None = None,
    ) -> Resource[Any]:
        return self._save(resource_type, resource, resource.id, expected_version)

    def delete(
        self, resource_type: ResourceType, resource_id: str, *, expected_version: str | None = None
    ) -> None:
        kind = str(resource_type.name)
        self._wait(self._writer.delete(kind, resource_id, _number(expected_version)))

    def _save(
        self, kind: ResourceType, resource: Resource[Any], known: str | None, version: str | None
    ) -> Resource[Any]:
        pushed = _pushed(str(kind.name), resource.model_dump(mode="json"), self.among)
        stored = self._wait(self._writer.save(pushed, known, _number(version)))
        return self._resource(stored, pushed.members)

    def _scan(self, where: Where, *, members: bool) -> Iterator[tuple[Stored, Resource[Any]]]:
        after = ""
        while page := self._wait(rows.select(self._db, where, 0, ROWS_PER_READ, after)):
            yield from zip(page, self._resources(page, members=members), strict=True)
            after = page[-1].id

    def _resources(self, page: list[Stored], *, members: bool) -> list[Resource[Any]]:
        groups = [stored.id for stored in page if members and stored.kind == "Group"]
        found = self._wait(rows.members_of(self._db, groups, self.among)) if groups else {}
        return [self._resource(stored, found.get(stored.id, {})) for stored in page]

    def _resource(self, stored: Stored, members: dict[str, str]) -> Resource[Any]:
        document = msgspec.json.decode(stored.document)
        document["id"] = stored.id
        document["meta"] = {
            "resourceType": stored.kind,
            "created": moment(stored.created_ms),
            "lastModified": moment(stored.modified_ms),
            "version": f'W/"{stored.version}"',
        }
        if members:
            document["members"] = [msgspec.json.decode(members[key]) for key in sorted(members)]
        kind = next(each for each in self._provider.resource_types if each.name == stored.kind)
        model: Any = self._provider.model_for(kind)
        resource: Resource[Any] = model.model_validate(document)
        return resource

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if monotonic() >= self.deadline:
            work.close()
            raise ApiError(503, "", "The request took too long.")
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def narrow(where: Where, kinds: list[str], wanted: "ScimFilter[Any]") -> None:
    """Adds the terms that an index can answer. The filter must still be applied to the rows."""
    node = wanted.ast
    terms = node.terms if isinstance(node, LogicalExpr) and node.op == _AND else (node,)
    for term in terms:
        if not isinstance(term, Comparison) or term.op != CompareOperator.eq:
            continue
        attribute = str(term.attr_path).lower()
        if not isinstance(term.value, str):
            continue
        if kinds == [_NAMES.get(attribute)]:
            where.equal("name_key", name_key(term.value))
        elif attribute in ("id", "externalid"):
            where.equal("id" if attribute == "id" else "external_id", term.value)


def shows_members(parameters: "ResponseParameters[Any] | None") -> bool:
    """Whether the answer includes a group's members."""
    if parameters is None:
        return True
    if parameters.attributes:
        return any("members" in str(path).lower() for path in parameters.attributes)
    return all(str(path).lower() != "members" for path in parameters.excluded_attributes or ())


def members_touched(patch: "PatchOp[Any]") -> set[str] | None:
    """The ids that a group's patch adds or removes. None if it may touch any other member."""
    touched: set[str] = set()
    for operation in patch.operations or ():
        path, value = str(operation.path or ""), operation.value
        verb = operation.op.value if operation.op else ""
        names = value if not path and isinstance(value, dict) else [path]
        if _PLAIN.issuperset(name.lower() for name in names):
            continue
        if verb == "remove" and (one := _ONE_MEMBER.fullmatch(path)):
            touched.add(one[1])
        elif verb != "replace" and path.lower() == "members" and (ids := _ids(value)):
            touched |= ids
        else:
            return None
    return touched


def _ids(members: object) -> set[str] | None:
    if not isinstance(members, list):
        return None
    ids = [member.get("value") if isinstance(member, dict) else None for member in members]
    plain = {each for each in ids if isinstance(each, str) and _ID.fullmatch(each)}
    return plain if all(isinstance(each, str) and each in plain for each in ids) else None


def _number(version: str | None) -> int | None:
    return None if version is None else int(version.strip('W/"'))


def _pushed(kind: str, resource: dict[str, Any], among: Collection[str] | None) -> Pushed:
    """Checks a resource against the limits, and prepares it for the `Writer`."""
    name = resource.get("userName" if kind == "User" else "displayName") or ""
    if kind == "User" and not _USER_NAME.fullmatch(name):
        raise _invalid("userName takes 1 to 128 letters, digits or _ . - @ + ' # ! ^ ~.")
    members = {each.get("value") or "": _json(each) for each in resource.get("members") or ()}
    if not name.strip() or "" in members:
        raise _invalid("A group needs a displayName, and each of its members a value.")
    external_id = resource.get("externalId") or ""
    if not all(len(t) <= MAX_NAME_CHARS and storable(t) for t in (name, external_id, *members)):
        raise _invalid(f"Names and ids take at most {MAX_NAME_CHARS} characters, and no NUL.")
    document = _json({key: value for key, value in resource.items() if key not in _NOT_KEPT})
    active = resource.get("active")
    return Pushed(kind, name, name_key(name), external_id, active, document, members, among)


def _json(value: object) -> str:
    if len(encoded := msgspec.json.encode(value)) > MAX_DOCUMENT_BYTES:
        raise _invalid(f"Apart from its members, a resource takes {MAX_DOCUMENT_BYTES} bytes.")
    return encoded.decode()


def _invalid(message: str) -> ApiError:
    return ApiError(400, "invalidValue", message)
