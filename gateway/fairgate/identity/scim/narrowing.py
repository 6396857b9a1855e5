"""What a request can be about at most, so that the rest need not be loaded."""

import re
from typing import Any

from scim2_models import PatchOp, ResponseParameters, ScimFilter
from scim2_models.path import CompareOperator, Comparison, LogicalExpr, LogicalOperator

from fairgate.identity.scim.entitlements import name_key
from fairgate.tenancy.rows import Where

_AND = LogicalOperator.and_
_NAMES = {"username": "User", "displayname": "Group"}
_ID = re.compile(r"[0-9a-f-]{36}")
_ONE_MEMBER = re.compile(rf'(?i:members\[value eq) "({_ID.pattern})"\]')
_PLAIN = frozenset({"id", "displayname", "externalid"})


def narrow(where: Where, kinds: list[str], wanted: "ScimFilter[Any]") -> None:
    """Adds what an index can answer. The filter must still be applied to what comes back."""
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
