"""The console over plain HTTP, as a browser would use it."""

import re
from html.parser import HTMLParser

from tests.support.processes import MASTER_KEY, bearer, client

POLICY = {
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src 'self';"
    " form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
# What Chromium sends with a page's own form under that referrer policy.
OWN_FORM = {"origin": "null", "sec-fetch-site": "same-origin"}


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.elements, self._texts = [], []
        if response.headers.get("content-type", "").startswith("text/html"):
            self.feed(response.text)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag in ("td", "dd"):
            self._texts.append(" ")

    def handle_data(self, data):
        self._texts.append(data)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def field(self, name):
        (found,) = (attributes for _, attributes in self.elements if attributes.get("id") == name)
        return found

    @property
    def links(self):
        return [each["href"] for each in self.all("a")]

    @property
    def secret(self):
        return re.search(r'id="secret"[^>]*>([^<]+)', self.response.text)[1]


def checked(response):
    """Every answer has the policy, and holds nothing that the policy would have to stop."""
    assert {name: response.headers.get(name) for name in POLICY} == POLICY
    assert response.status_code < 500, response.request.url
    page = Page(response)
    for tag, attributes in page.elements:
        assert tag not in ("script", "style", "iframe", "marquee"), response.request.url
        assert not any(name == "style" or name.startswith("on") for name in attributes)
    return page


def ticket_for(gateway, token=MASTER_KEY):
    return gateway.http.post("/admin/tickets", headers=bearer(token)).json()["ticket"]


class Visitor:
    def __init__(self, gateway, token=MASTER_KEY):
        self.http = client(gateway.url)
        self.http.post("/ui/signin", data={"ticket": ticket_for(gateway, token)})
        inputs = self.get("/ui/signout").all("input")
        self.csrf = next(each["value"] for each in inputs if each["name"] == "csrf")

    def get(self, path, /, **params):
        return checked(self.http.get(path, params=params or None))

    def post(self, path, /, **fields):
        return checked(self.http.post(path, data={"csrf": self.csrf} | fields, headers=OWN_FORM))

    def submit(self, path, /, **fields):
        """The page that an accepted form leads to."""
        answer = self.post(path, **fields)
        assert answer.status == 303, answer.text
        return self.get(answer.response.headers["location"])
