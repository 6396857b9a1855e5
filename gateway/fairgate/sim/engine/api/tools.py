"""Tool choices and answer formats, once each API's own spelling is taken off."""

from fairgate.sim.engine.api.errors import Refusal
from fairgate.sim.engine.api.exchange import Json

# Asked for JSON of no particular shape, the engine still says what it is.
ANY_OBJECT: Json = {"properties": {"simulated": {"const": True}}}


def forced_call(schemas: dict[str, Json | None], name: object = None) -> tuple[str, Json]:
    """The tool called `name`, or else the first, with the schema of its arguments."""
    chosen = next(iter(schemas), None) if name is None else name
    if not isinstance(chosen, str) or chosen not in schemas:
        raise Refusal("tool_choice asks for a tool that is not in `tools`.", "tool_choice")
    return chosen, schemas[chosen] or {}


def format_schema(kind: str, schema: Json | None) -> Json | None:
    """The schema that an answer format asks for, or None for prose."""
    return schema or ANY_OBJECT if kind in ("json_object", "json_schema") else None
