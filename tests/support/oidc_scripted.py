"""An issuer whose tokens a test writes itself, to send what no real provider would sign."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from joserfc import jws
from joserfc.jwk import ECKey, RSAKey

ABSENT = object()


class ScriptedIssuer:
    def __init__(self):
        self.key = RSAKey.generate_key(2048, {"kid": "first"})
        self.keys = [self.key]
        self.up = True
        self.key_fetches = 0
        self.discovery = {}
        self.token_answer = {}
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("content-length", 0)))
                body = json.dumps(issuer._document(self.path)).encode()
                self.send_response(200 if issuer.up else 503)
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def do_POST(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def add_key(self, kid):
        self.keys.append(ECKey.generate_key("P-256", {"kid": kid}))
        return self.keys[-1]

    def claims(self, subject, **claims):
        usual = {"iss": self.url, "sub": subject, "aud": "fairgate", "exp": time.time() + 600}
        claims = usual | {"preferred_username": subject, "groups": ["physics"]} | claims
        return {name: value for name, value in claims.items() if value is not ABSENT}

    def token(self, subject, key=None, header=None, **claims):
        key = key or self.key
        algorithm = {"RSA": "RS256", "EC": "ES256", "oct": "HS256"}[key.key_type]
        header = {"alg": algorithm, "typ": "at+jwt", "kid": key.kid or "first"} | (header or {})
        registry = jws.JWSRegistry(algorithms=[header["alg"]], strict_check_header=False)
        payload = json.dumps(self.claims(subject, **claims))
        return jws.serialize_compact(header, payload, key, registry=registry)

    def _document(self, path):
        if path == "/keys":
            self.key_fetches += 1
            return {"keys": [key.as_dict(private=False) for key in self.keys]}
        if path == "/token":
            return self.token_answer
        paths = {"jwks_uri": "keys", "authorization_endpoint": "auth", "token_endpoint": "token"}
        endpoints = {name: f"{self.url}/{path}" for name, path in paths.items()}
        return {"issuer": self.url} | endpoints | self.discovery
