"""A gateway with access tokens, single sign-on and provisioning, as its provider uses it."""

import pytest

from tests.e2e.admin.api.office import ORGS, SETTINGS, Office
from tests.support import exporting
from tests.support.oidc import role_block
from tests.support.processes import bearer, client, model_block
from tests.support.waiting import until

SCIM_TOKEN = "scim-token-of-more-than-thirty-two-bytes"
USER = "urn:ietf:params:scim:schemas:core:2.0:User"
GROUP = "urn:ietf:params:scim:schemas:core:2.0:Group"
ENTERPRISE = "urn:ietf:params:scim:schemas:extension:enterprise:2.0:User"
ROLES = (
    role_block("admins", "proxy_admin")
    + role_block("north-admins", "org_admin", org="north")
    + role_block("physics", "member", team="optics")
)

# Between them, the tests that have this run each query.
on_each_store = pytest.mark.parametrize("campus", ["sqlite", "postgres"], indirect=True)


def jwt_block(issuer, settings=""):
    return f"""
jwt {{
  issuer = "{issuer}"
  audience = "fairgate"
  type = "at+jwt"
  {settings}
  map {{
    value = "physics"
    team = "optics"
  }}
  map {{
    claim = "realm.department"
    value = "rocks"
    team = "geology"
    project = "eval"
  }}
  map {{
    value = "lasers"
    team = "lasers"
  }}
}}
"""


def scim_block(lab):
    token = lab.path("scim.token")
    token.write_text(SCIM_TOKEN + "\r\n")
    return f"""
scim {{
  token_file = "{token}"
  base_url = "https://llm.example.org/scim/v2"
  group "Lab Optics" {{ team = "optics" }}
  group "Lab Leads" {{
    team = "lasers"
    role = "team_admin"
  }}
}}
"""


def reload(gateway, old, new):
    text = gateway.config.read_text()
    assert old in text
    gateway.config.write_text(text.replace(old, new))
    assert exporting.reload(gateway), gateway.output()


class Directory:
    """A provider's side of SCIM."""

    def __init__(self, gateway):
        headers = bearer(SCIM_TOKEN) | {"content-type": "application/scim+json; charset=utf-8"}
        self.http = client(f"{gateway.url}/scim/v2", headers=headers)

    def create(self, path, body):
        response = self.http.post(path, json=body)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def user(self, name, **fields):
        return self.create("/Users", {"schemas": [USER], "userName": name, "active": True} | fields)

    def find(self, path, wanted, **params):
        response = self.http.get(path, params={"filter": wanted, **params})
        assert response.status_code == 200, response.text
        return response.json().get("Resources", [])

    def group(self, name):
        """It is created if it is new."""
        found = self.find("/Groups", f'displayName eq "{name}"', excludedAttributes="members")
        body = {"schemas": [GROUP], "displayName": name}
        return found[0]["id"] if found else self.create("/Groups", body)

    def patch(self, path, *operations, status=204):
        body = {"schemas": ["urn:ietf:params:scim:api:messages:2.0:PatchOp"]}
        response = self.http.patch(path, json=body | {"Operations": operations})
        assert response.status_code == status, response.text

    def members(self, op, group, *ids):
        value = [{"$ref": None, "value": each} for each in ids]
        self.patch(f"/Groups/{self.group(group)}", {"op": op, "path": "members", "value": value})

    def activate(self, user_id, value):
        self.patch(f"/Users/{user_id}", {"op": "Replace", "path": "active", "value": value})


class Campus(Office):
    def __init__(self, lab, provider, settings="", sso=ROLES, **options):
        self.provider = provider
        url = lab.scripted().url
        settings += SETTINGS + model_block("m", url) + model_block("other", url)
        settings += jwt_block(provider.url) + scim_block(lab)
        super().__init__(provider.gateway(lab, settings, sso=sso, orgs=ORGS, **options))
        self.scim = Directory(self.gateway)
        # On a busy machine the first fetch can time out.
        until(lambda: self.status({"key": "a.b.c"}) == [401], "the provider's keys")

    def browser(self, subject, **claims):
        """One that is signed in, and sends its CSRF token."""
        self.provider.account(subject, **claims)
        browser, landed = self.provider.sign_in(self.gateway, subject)
        assert landed.status_code == 302, landed.text
        browser.headers["x-csrf-token"] = browser.get("/admin/session").json()["csrf_token"]
        return browser

    def token(self, subject, **claims):
        return {"key": self.provider.access_token(subject, **{"groups": ["physics"]} | claims)}

    def roles(self, name):
        return {(r["role"], r["team"]) for r in self.ok(f"GET /users/{name}/roles")["roles"]}

    def disabled(self, name):
        return self.ok(f"GET /users/{name}/export")["user"]["disabled_at"] is not None

    def entries(self, **wanted):
        return self.ok("GET /audit", order="desc", limit=200, **wanted)
