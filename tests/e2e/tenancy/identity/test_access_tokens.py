"""Access tokens on the inference API."""

import base64
import hmac
import json
import sys
import time

import pytest
from joserfc.jwk import RSAKey

from tests.e2e.admin.api.office import ORGS, SETTINGS, Office, refusal, unique
from tests.e2e.tenancy.identity.campus import jwt_block, on_each_store, reload
from tests.support import processes
from tests.support.oidc_scripted import ABSENT, ScriptedIssuer
from tests.support.processes import bearer, model_block
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for

TELLS_ITS_IMPORTS = """
import atexit, sys
from fairgate.cli import main
heavy = {"joserfc", "pydantic", "scim2_server"}
atexit.register(lambda: print("imported:", sorted(heavy & set(sys.modules))))
main()
"""


def open_with(lab, block, settings=SETTINGS):
    url = lab.scripted().url
    models = model_block("m", url) + model_block("other", url)
    return Office(lab.gateway(settings + models + block, orgs=ORGS))


@pytest.fixture(scope="module")
def issuer(module_lab):
    return module_lab.own(ScriptedIssuer())


@pytest.fixture(scope="module")
def office(module_lab, issuer):
    office = open_with(module_lab, jwt_block(issuer.url, 'rpm = 12\nclock_skew = "2s"'))
    yield office
    assert "Traceback" not in office.gateway.output()


def status(office, *tokens, **options):
    return office.status(*({"key": token} for token in tokens), **options)


def key_of(office, name):
    (key,) = (key for key in office.ok("GET /keys", limit=200)["keys"] if key["owner"] == name)
    return key


def part(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


def with_the_public_key_as_secret(issuer):
    text = f"{part({'alg': 'HS256', 'typ': 'at+jwt', 'kid': 'first'})}.{part(issuer.claims('x'))}"
    signature = hmac.digest(issuer.key.as_pem(private=False), text.encode(), "sha256")
    return f"{text}.{base64.urlsafe_b64encode(signature).decode().rstrip('=')}"


def with_other_claims(issuer):
    header, _, signature = issuer.token("x").split(".")
    return f"{header}.{part(issuer.claims('y'))}.{signature}"


REFUSED = {
    "alg none": lambda i: f"{part({'alg': 'none', 'typ': 'at+jwt'})}.{part(i.claims('x'))}.",
    "HS256": with_the_public_key_as_secret,
    "altered": with_other_claims,
    "another key": lambda i: i.token("x", RSAKey.generate_key(2048, {"kid": "first"})),
    "expired": lambda i: i.token("x", exp=time.time() - 3),
    "no exp": lambda i: i.token("x", exp=ABSENT),
    "exp NaN": lambda i: i.token("x", exp=float("nan")),
    "exp as text": lambda i: i.token("x", exp="9999999999"),
    "early": lambda i: i.token("x", nbf=time.time() + 600),
    "nbf past int64": lambda i: i.token("x", nbf=2**63 + 5),
    "issued later": lambda i: i.token("x", iat=time.time() + 600),
    "audience": lambda i: i.token("x", aud=["fairgate-2", "fair"]),
    "no audience": lambda i: i.token("x", aud=ABSENT),
    "issuer": lambda i: i.token("x", iss=f"{i.url}/"),
    "no subject": lambda i: i.token("x", sub=ABSENT),
    "NUL in subject": lambda i: i.token("x\0"),
    "ID token": lambda i: i.token("x", header={"typ": "JWT"}),
    "unmapped": lambda i: i.token("x", groups=["physics-2"]),
    "part of a group": lambda i: i.token("x", groups="astrophysics"),
    "no project": lambda i: i.token("x", groups=[], realm={"department": "rocks"}),
    "no JSON": lambda i: "a.b.c",
    "empty": lambda i: "..",
    "header is a list": lambda i: f"{part(['alg'])}.{part({})}.AA",
    "alg is a list": lambda i: f"{part({'alg': [], 'typ': 1})}.{part({})}.AA",
    "deep header": lambda i: base64.urlsafe_b64encode(b"[" * 3000).decode() + ".e30.AA",
}


@pytest.mark.parametrize("fault", REFUSED)
def test_every_refusal_is_that_of_a_wrong_key(office, issuer, fault):
    before, wrong_key = office.state(), office.chat({"key": "fg-wrong"})
    response = office.chat({"key": REFUSED[fault](issuer)})
    assert (response.status_code, response.json()["error"]) == (401, wrong_key.json()["error"])
    assert office.state() == before


def test_the_reason_is_logged_and_the_token_is_not(office, issuer):
    token = issuer.token("secretive", aud="other")
    assert status(office, token) == [401]
    assert "an access token was refused: it has the wrong audience" in office.gateway.output()
    assert token.split(".")[1] not in office.gateway.output()


def test_a_person_is_one_key_whatever_their_token(office, issuer):
    tokens = [issuer.token("ada-sub", jti=n, preferred_username="ada") for n in range(14)]
    answers = status(office, *tokens)
    assert answers[:12] == [200] * 12
    assert 429 in answers
    assert status(office, issuer.token("bob", aud=["x", "fairgate"], groups="physics")) == [200]
    key = key_of(office, "ada")
    assert (key["id"][:4], key["team"], key["rpm"]) == ("jwt-", "optics", 12)
    until(lambda: key["id"] in str(office.gateway.spend(group_by="key")), "the usage")
    assert "ada-sub" not in office.call("GET /audit", limit=200).text
    assert refusal(office.call(f"POST /keys/{key['id']}/rotate", {})) == (409, "key_has_no_secret")
    assert office.call("GET /whoami", by=tokens[0]).status_code == 401


def test_allow_lists_model_lists_and_budgets_apply(office, issuer):
    token = issuer.token("cyd", groups=["lasers"])
    assert status(office, token) == [200]
    key = {"kind": "key", "name": key_of(office, "cyd")["id"]}
    office.ok("PUT /allowlists", key | {"cidrs": ["192.0.2.0/24"]})
    assert status(office, token) + status(office, token, address="192.0.2.1") == [403, 200]
    office.ok("PUT /allowlists", key | {"cidrs": []})
    office.ok("PUT /teams/lasers/models", {"models": ["m"]})
    assert status(office, token, model="other") in ([403], [404])
    office.ok("PUT /budgets", key | {"unit": "tokens", "max_cost": 1})
    assert refusal(office.chat({"key": issuer.token("cyd")}))[0] == 429


def test_a_disabled_team_cuts_cached_tokens_and_the_person_can_move(office, issuer):
    office.ok("POST /teams/geology/projects", {"name": "eval"})
    token = issuer.token("dee", groups=[], realm={"department": "rocks"})
    assert status(office, token) == [200]
    key = key_of(office, "dee")
    assert (key["team"], key["project"]) == ("geology", "eval")
    office.ok("DELETE /teams/geology")
    assert status(office, token, issuer.token("dee")) == [401, 200]
    assert key_of(office, "dee") == key | {"org": "north", "team": "optics", "project": None}


def test_a_cached_token_ends_at_its_expiry(office, issuer):
    token = issuer.token("eve", exp=time.time() + 1)
    assert status(office, token) == [200]
    until(lambda: office.gateway.http.get("/v1/models", headers=bearer(token)).is_error, "expiry")


@on_each_store
def test_one_person_is_revoked_and_restored(campus):
    name = unique("fay")
    token, other = campus.token(name), campus.token(unique("gus"))
    assert campus.status(token, other) == [200, 200]
    key = campus.ok(f"DELETE /users/{name}/jwt")
    assert campus.status(token, campus.token(name), other) == [401, 401, 200]
    for cut, undo, body in (
        (f"DELETE /keys/{key['id']}", f"PUT /users/{name}/jwt", None),
        (f"DELETE /users/{name}", "POST /users", {"name": name}),
    ):
        campus.ok(f"PUT /users/{name}/jwt")
        assert campus.status(token) == [200]
        campus.ok(cut)
        assert campus.status(token, campus.token(name, preferred_username="new")) == [401, 401]
        campus.ok(undo, body)
        assert campus.status(token) == [200]


def test_unknown_keys_cause_one_fetch_in_min_refresh(office, issuer):
    assert status(office, issuer.token("hal")) == [200]
    before = issuer.key_fetches
    flood = [issuer.token("hal", header={"kid": f"k{n}"}) for n in range(50)]
    assert status(office, *flood) == [401] * 50
    assert issuer.key_fetches <= before + 1


def test_a_provider_that_is_down_stops_only_tokens(lab):
    issuer = lab.own(ScriptedIssuer())
    issuer.up = False
    office = open_with(lab, jwt_block(issuer.url, 'min_refresh = "100ms"'))
    assert office.status(office.key()) == [200]
    assert refusal(office.chat({"key": issuer.token("ida")})) == (503, "provider_unavailable")
    issuer.up = True
    until(lambda: status(office, issuer.token("ida")) == [200], "the provider's keys")

    rotated = issuer.add_key("second")
    until(lambda: status(office, issuer.token("ida", rotated)) == [200], "the new key")
    issuer.up, token = False, issuer.token("ida", groups=["lasers"])
    assert status(office, issuer.token("ida", header={"kid": "third"}), token) == [401, 200]
    reload(office.gateway, 'value = "lasers"', 'value = "masers"')
    assert status(office, token, issuer.token("ida")) == [401, 200]


def test_libraries_are_imported_for_their_block_only(lab, issuer, monkeypatch):
    monkeypatch.setattr(processes, "FAIRGATE", [sys.executable, "-c", TELLS_ITS_IMPORTS])
    office = open_with(lab, "# here\n")
    for path in ("/scim/v2/Users", "/admin/login", "/.well-known/oauth-protected-resource"):
        assert office.gateway.http.get(path).status_code == 404
    assert status(office, issuer.token("jo")) == [401]
    office.gateway.stop()
    assert "imported: []" in office.gateway.output()

    office.gateway.start()
    reload(office.gateway, "# here\n", jwt_block(issuer.url))
    assert status(office, token := issuer.token("jo")) == [200]
    reload(office.gateway, jwt_block(issuer.url), "")
    assert status(office, token) == [401]
    office.gateway.stop()
    assert "imported: ['joserfc']" in office.gateway.output()


def test_a_token_charges_a_tags_budget_only_if_its_team_is_entitled(lab, issuer):
    office = open_with(lab, jwt_block(issuer.url), 'tags { allowed = ["grant"] }\n')
    token, tagged = issuer.token(unique("person")), {"x-fairgate-tags": "grant"}
    for team, expected in ("geology", 403), ("optics", 200):
        office.ok("PUT /budgets", {"kind": "tag", "name": "grant", "max_cost": 1, "teams": [team]})
        assert office.gateway.post(CHAT, body_for(CHAT), token, tagged).status_code == expected
