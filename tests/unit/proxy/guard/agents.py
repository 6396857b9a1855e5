"""Requests in the shapes that coding agents send, a few turns into a task."""

import json

CACHED = {"cache_control": {"type": "ephemeral"}}
SOURCE = '\n@app.post("/in")\ndef login(password: str):\n    return split(r"\\s+\\n", a)\n'
PARAMETERS = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "file": {"type": "string", "description": "The absolute path"},
        "password": {"type": "string"},
        "limit": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "offset": {"type": "integer", "maximum": 2147483647, "default": 4294967295},
    },
}
# A tool's arguments are data, whatever they look like.
ARGUMENTS = {"file": "/srv/app.py", "type": "image", "content": SOURCE, "uuid": "1"}
CLAUDE_CODE = {
    "max_tokens": 32000,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.200; cch=1a2b3;"},
        {"type": "text", "text": "You are a coding agent.", **CACHED},
    ],
    "metadata": {"user_id": json.dumps({"device_id": "9f86d081884c7d65" * 4, "session_id": "s"})},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "tools": [{"name": "Write", "description": "Writes a file.", "input_schema": PARAMETERS}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Fix the login.", **CACHED}]},
        {"role": "system", "content": "Plan mode is off."},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "EqoBCkgIARABGAIiQL2UoU0b"},
                {"type": "redacted_thinking", "data": "EmwKAhgBEgy3va3pzix"},
                {"type": "text", "text": "Writing it.", "citations": None},
                {"type": "tool_use", "id": "toolu_01A09q", "name": "Write", "input": ARGUMENTS},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_01A09q",
                    "is_error": False,
                    "content": [
                        {"type": "text", "text": SOURCE},
                        {"type": "tool_reference", "tool_name": "Write"},
                    ],
                }
            ],
        },
    ],
}
SHELL = {"type": "function", "name": "shell", "strict": False, "parameters": PARAMETERS}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.+)\\n/'}
CODEX = {
    "instructions": "You are a coding agent.",
    "tools": [
        SHELL,
        {"type": "custom", "name": "apply_patch", "format": GRAMMAR},
        {"type": "namespace", "name": "mcp__docs", "tools": [SHELL]},
        {"type": "web_search"},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "0199a213-81c0-7800-8aa1-bbab2a035a53",
    "text": {"verbosity": "low"},
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Go"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAAABo"},
        {
            "type": "function_call",
            "name": "shell",
            "call_id": "c1",
            "arguments": json.dumps(ARGUMENTS),
        },
        {"type": "function_call_output", "call_id": "c1", "output": json.dumps({"output": SOURCE})},
        {"type": "custom_tool_call", "name": "apply_patch", "call_id": "c2", "input": SOURCE},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "Done"},
        {"type": "web_search_call", "action": {"type": "search", "query": "re.split"}},
        {
            "type": "message",
            "role": "assistant",
            "phase": "final_answer",
            "content": [{"type": "output_text", "text": "Fixed.", "annotations": []}],
        },
    ],
}
