"""The pages under /ui/. They hold no privilege: each calls operations as the signed-in person.

`site` finds the page and the session, and guards forms. A page gets a `PageContext`, calls the
admin API through it, and renders a template. A form is shown by a GET and sent to the same path,
so a refusal can show it again with its input. Its fields come from its operation's struct.
"""

from urllib.parse import quote

HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src 'self';"
    " form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def sign_in_link(gateway_url: str, ticket: str) -> str:
    return f"{gateway_url}/ui/signin?ticket={quote(ticket, safe='')}"
