"""Which usage a reader may see."""

from msgspec import Struct


class Visibility(Struct, frozen=True):
    """A request is visible if it matches any of the three. With all of them empty, none is."""

    orgs: frozenset[str] = frozenset()
    teams: frozenset[str] = frozenset()
    user_ids: frozenset[str] = frozenset()


def restriction(visible: Visibility | None) -> tuple[str, list[list[str]]]:
    """An SQL condition, and its arguments from `$3` on."""
    if visible is None:
        return "TRUE", []
    # Keys without an owner are recorded under "", which is nobody's id.
    allowed = [visible.orgs, visible.teams, visible.user_ids - {""}]
    return "(org = ANY($3) OR team = ANY($4) OR user_id = ANY($5))", list(map(sorted, allowed))
