"""The request of a coding agent late in its session: the same 200 KB on every run."""

import json

import msgspec

SIZE = 200_000
SUBJECTS = ("file", "symbol", "test", "branch", "ticket")
VERBS = ("read", "search", "edit", "list")
RULES = (
    "You are a coding agent in a research lab's repository. Read before you edit, keep each "
    "change small, run the tests afterwards, and answer in the user's language.\n"
)
FUNCTION = '''
def load_series_{n}(path: Path, window: int = {n}) -> dict[str, list[float]]:
    """Mean température (°C) per station → a rolling window of {n} readings."""
    series: dict[str, list[float]] = defaultdict(list)
    for line in path.read_text(encoding="utf-8").split("\\n"):
        if match := re.fullmatch(r"(\\w+)\\t(-?\\d+\\.\\d+)", line):
            series[match[1]].append(float(match[2]))
        elif line.strip():
            raise ValueError(f"{{path}}: cannot read {{line!r}}")
    return {{name: rolling_mean(values, window) for name, values in series.items()}}
'''


def request(size=SIZE):
    tools = [_tool(verb, subject) for verb in VERBS for subject in SUBJECTS]
    messages = [{"role": "system", "content": RULES * 40}]
    body = {"messages": messages, "tools": tools, "tool_choice": "auto", "max_tokens": 4096}
    length = len(msgspec.json.encode(body))
    while length < size:
        turn = _turn(len(messages))
        messages += turn
        length += len(msgspec.json.encode(turn)) - 1
    return body


def _tool(verb, subject):
    properties = {
        "path": {"type": "string", "description": f"Where the {subject} is, from the root."},
        "limit": {"type": "integer", "minimum": 1, "description": "The most lines to return."},
        "format": {"type": "string", "enum": ["text", "json", "diff"]},
        "exclude": {"type": "array", "items": {"type": "string"}, "description": "Glob patterns."},
    }
    advice = f"Use this to {verb} a {subject}. Long output is cut, so ask for what you need. "
    return {
        "type": "function",
        "function": {
            "name": f"{verb}_{subject}",
            "description": advice * 5,
            "parameters": {"type": "object", "properties": properties, "required": ["path"]},
        },
    }


def _turn(n):
    path = f"climate/stations_{n}.py"
    function = {"name": "read_file", "arguments": json.dumps({"path": path, "limit": 400})}
    call = {"id": f"call_{n:08d}", "type": "function", "function": function}
    source = "\n".join(FUNCTION.format(n=n + offset) for offset in range(1 + n % 9))
    question = {"role": "user", "content": f"Le test échoue à Zürich et à 東京 🙁 Regarde {path}."}
    return [
        *([question] if n % 5 == 1 else []),
        {"role": "assistant", "content": f"I will read `{path}` first.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": source},
    ]
