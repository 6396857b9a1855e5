"""npm's `oidc-provider`, installed on demand into `.tools/`.

    provider = lab.own(OidcProvider(lab.path("oidc.log")))
    gateway = provider.gateway(lab, settings, sso=role_block("admins", "proxy_admin"))
    provider.account("ada", groups=["admins"])

Its one form has the fields `login` (an account's id) and `password` (anything), and a submit
button. `provider.sign_in(gateway, "ada")` fills it in without a browser.
"""

from pathlib import Path
from urllib.parse import urljoin

from tests.support import node
from tests.support.processes import Gateway, Process, client, free_port, write_config

# Under an alias, because the installer takes scoped names.
ALIAS = "@tests/oidc"
PACKAGE = f"{ALIAS}@npm:oidc-provider@9.16.1"
CLIENT_ID = "fairgate-admin"
CLIENT_SECRET = "s3cret with:odd+characters%"


def role_block(value, role, **place):
    where = "".join(f'{key} = "{name}"\n' for key, name in place.items())
    return f'role {{\nvalue = "{value}"\nrole = "{role}"\n{where}}}\n'


class OidcProvider(Process):
    def __init__(self, log):
        program, nothing = node._installed(PACKAGE, "none")
        script = Path(__file__).with_name("oidc_provider.mjs")
        library = Path(nothing).parents[1] / ALIAS / "lib" / "index.js"
        super().__init__([program, script, library], log, env={})
        self.url = self.wait_for_url()
        self.http = client(self.url)
        self._accounts, self._clients = {}, {}

    def set(self, **state):
        """`refresh`: whether it issues refresh tokens. `idTokenSeconds`: how long those last."""
        self.http.post("/control", json=state).raise_for_status()

    def account(self, subject, **claims):
        self._accounts[subject] = {"preferred_username": subject, **claims}
        self.set(accounts=self._accounts)

    def remove(self, subject):
        del self._accounts[subject]
        self.set(accounts=self._accounts)

    def register(self, client_id, **metadata):
        """This may forget the sign-ins and tokens that there are."""
        self._clients[client_id] = {"client_id": client_id, **metadata}
        self.set(clients=list(self._clients.values()))

    def gateway(self, lab, settings="", *, sso="", public=False, **options):
        """One with an `sso` block, inside which `sso` goes."""
        port = free_port()
        callback, client_id = f"http://127.0.0.1:{port}/admin/callback", f"{CLIENT_ID}-{port}"
        secret = lab.path("sso.secret")
        secret.write_text(CLIENT_SECRET + "\n")
        self.register(
            client_id,
            redirect_uris=[callback],
            grant_types=["authorization_code", "refresh_token"],
            **(
                {"token_endpoint_auth_method": "none"}
                if public
                else {"client_secret": CLIENT_SECRET}
            ),
        )
        block = f"""
sso {{
  issuer = "{self.url}"
  client_id = "{client_id}"
  client_secret_file = {"null" if public else f'"{secret}"'}
  redirect_url = "{callback}"
  scopes = ["openid", "profile", "email", "groups"]
  {sso}
}}
"""
        config = write_config(lab.path("gateway"), settings + block, **options)
        config.write_text(config.read_text().replace('"127.0.0.1:0"', f'"127.0.0.1:{port}"', 1))
        return lab.own(Gateway(config))

    def authorize(self, url, subject):
        """Signs in at `url`, and returns where the provider then sends the browser."""
        with client(self.url) as browser:
            while url.startswith(f"{self.url}/"):
                form = {"login": subject, "password": "any"}
                answer = (
                    browser.post(url, data=form) if "/interaction/" in url else browser.get(url)
                )
                assert answer.is_redirect, answer.text
                url = urljoin(url, answer.headers["location"])
        return url

    def sign_in(self, gateway, subject, **query):
        """A client that keeps its cookies, and the callback's answer."""
        browser = client(gateway.url)
        begun = browser.get("/admin/login", params=query)
        assert begun.status_code == 302, begun.text
        return browser, browser.get(self.authorize(begun.headers["location"], subject))

    def access_token(self, subject, **claims):
        """For the audience "fairgate"."""
        self.account(subject, **claims)
        grant = {"grant_types": ["client_credentials"], "response_types": []}
        self.register(subject, client_secret="s", **grant)
        form = {"grant_type": "client_credentials", "resource": "urn:fairgate"}
        return self.http.post("/token", data=form, auth=(subject, "s")).json()["access_token"]
