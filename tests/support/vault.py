"""A real Vault in development mode on loopback, for the length of a test session."""

import os
import secrets
import shutil
import subprocess
import time

import httpx

from tests.support import servers
from tests.support.processes import free_port


def find_vault():
    return servers.find_programs(["vault"], package="vault") / "vault"


class Vault:
    """Its KV version 2 engine is mounted at `secret`, and `token` may do everything."""

    def __init__(self, program):
        self.token = secrets.token_hex(12)
        self._program = program
        self._folder = servers.scratch_folder("vault")
        self._process = None
        self._listen = f"127.0.0.1:{free_port()}"
        self.address = f"http://{self._listen}"
        self.http = httpx.Client(
            base_url=self.address, headers={"X-Vault-Token": self.token}, trust_env=False
        )

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def write(self, path, fields):
        self.http.post(f"/v1/secret/data/{path}", json={"data": fields}).raise_for_status()

    def read(self, path):
        return self.http.get(f"/v1/secret/data/{path}").raise_for_status().json()["data"]["data"]

    def token_for(self, path, *capabilities):
        """A new token with only these rights on the secrets that `path` matches."""
        name = secrets.token_hex(6)
        rights = ", ".join(f'"{each}"' for each in capabilities)
        policy = f'path "secret/data/{path}" {{ capabilities = [{rights}] }}'
        self.http.put(f"/v1/sys/policies/acl/{name}", json={"policy": policy}).raise_for_status()
        made = self.http.post("/v1/auth/token/create", json={"policies": [name]})
        return made.raise_for_status().json()["auth"]["client_token"]

    def _start(self):
        log = self._folder / "log"
        # Clustering would take the next port too, which may not be free.
        (self._folder / "server.hcl").write_text("disable_clustering = true\n")
        command = [self._program, "server", "-dev", "-dev-no-store-token", "-config=server.hcl"]
        command += [f"-dev-root-token-id={self.token}", f"-dev-listen-address={self._listen}"]
        # Built from nothing, so that a developer's own VAULT_* variables have no say.
        environment = {"PATH": os.defpath, "HOME": str(self._folder), "CHECKPOINT_DISABLE": "1"}
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env=environment,
                **servers.unprivileged(),
            )
        deadline = time.monotonic() + 60
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Vault did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.05)

    def _is_ready(self):
        # The engine is mounted, and then upgraded, after the server has begun to answer.
        try:
            self.write("ready", {"ready": "yes"})
        except httpx.HTTPError:
            return False
        return True
