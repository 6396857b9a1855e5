"""What a caller's requests must carry, and the tags that they are accounted under."""

from fairgate.config import schema
from fairgate.tenancy.authenticator import Caller
from fairgate.wire.errors import ApiError, invalid, quoted
from fairgate.wire.json import Object

MAX_HEADER_TAGS = 8


class Policy:
    def __init__(self, settings: schema.Policy, limits: schema.Limits) -> None:
        self._settings = settings
        self.max_body_bytes = settings.max_body_bytes or limits.max_body_bytes
        self.max_response_bytes = settings.max_response_bytes or limits.max_response_bytes

    def enforce(self, fields: Object, tags: tuple[str, ...]) -> None:
        settings = self._settings
        if not (settings.require or settings.require_tags):
            return
        missing = [path for path in settings.require if not _present(fields, path)]
        if settings.require_tags and not tags:
            missing.append("a request tag")
        if missing:
            raise ApiError(400, "policy", f"Policy {settings.name} requires: {', '.join(missing)}.")


def _present(value: object, path: str) -> bool:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return (value.strip() if isinstance(value, str) else value) not in (None, "", [], {})


class Policies:
    def __init__(self, config: schema.Config) -> None:
        self._named = {each.name: Policy(each, config.limits) for each in config.policy}
        self._of_team = {
            team: self._named[each.name] for each in config.policy for team in each.teams
        }
        self.none = Policy(schema.Policy(name=""), config.limits)
        self.tag_header = config.tags.header
        self._allowed_tags = frozenset(config.tags.allowed)

    def of(self, caller: Caller) -> Policy:
        """A key whose own policy has left the configuration falls back to its team's."""
        return self._named.get(caller.policy) or self._of_team.get(caller.team, self.none)

    def tags(self, caller: Caller, header_lines: list[str]) -> tuple[str, ...]:
        if not header_lines:
            return caller.tags
        given = dict.fromkeys(filter(None, map(str.strip, ",".join(header_lines).split(","))))
        if len(given) > MAX_HEADER_TAGS:
            raise invalid(self.tag_header, f"A request can carry at most {MAX_HEADER_TAGS} tags.")
        for tag in given:
            if tag not in self._allowed_tags:
                message = f"The tag {quoted(tag)} in {self.tag_header} is not an allowed one."
                raise invalid(self.tag_header, message)
        return tuple(dict.fromkeys([*caller.tags, *given]))
