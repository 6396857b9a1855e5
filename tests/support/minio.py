"""A real MinIO on loopback, which can be stopped and started again on the same port."""

import os
import secrets
import shutil
import subprocess
from contextlib import closing

import httpx

from tests.support import servers
from tests.support.processes import free_port
from tests.support.waiting import until


def find_minio():
    return servers.find_programs(["minio"], package="minio-server") / "minio"


class Minio:
    """`s3` is a botocore client that may do everything."""

    def __init__(self, program):
        self.access_key, self.secret_key = secrets.token_hex(8), secrets.token_hex(16)
        self._program = program
        self._folder = servers.scratch_folder("minio")
        self._listen = f"127.0.0.1:{free_port()}"
        self.endpoint = f"http://{self._listen}"
        self.process = None
        self.s3 = self._client("s3")

    def _client(self, service):
        from botocore.config import Config
        from botocore.session import Session

        nowhere = (None, None, os.devnull, None)
        sealed = {"config_file": nowhere, "credentials_file": nowhere, "profile": (None,) * 4}
        return Session(sealed).create_client(
            service,
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(s3={"addressing_style": "path"}, proxies={}, defaults_mode="legacy"),
        )

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.s3.close()
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self):
        if self.process is not None:
            return
        log = self._folder / "log"
        environment = {
            "PATH": os.defpath,
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [self._program, "server", "data", "--address", self._listen, "--quiet"],
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env=environment,
                **servers.unprivileged(),
            )

        def ready():
            assert self.process.poll() is None, f"MinIO exited:\n{log.read_text()[-2000:]}"
            try:
                return http.get(f"{self.endpoint}/minio/health/cluster").is_success
            except httpx.HTTPError:
                return False

        with httpx.Client(trust_env=False, verify=False) as http:
            until(ready, "MinIO", 60)

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    def new_bucket(self, *, lock=True):
        name = f"bucket-{secrets.token_hex(6)}"
        self.s3.create_bucket(Bucket=name, ObjectLockEnabledForBucket=lock)
        return name

    def access(self):
        """The keywords of `open_location`."""
        return {name: getattr(self, name) for name in ("endpoint", "access_key", "secret_key")}

    def temporary_access(self):
        """Like `access`, with keys and a session token from MinIO's own STS."""
        with closing(self._client("sts")) as sts:
            role = {"RoleArn": "arn:minio:iam:::role/auditor", "RoleSessionName": "auditor"}
            given = sts.assume_role(**role)["Credentials"]
        return {
            "endpoint": self.endpoint,
            "access_key": given["AccessKeyId"],
            "secret_key": given["SecretAccessKey"],
            "session_token": given["SessionToken"],
        }

    def export_block(self, name, bucket, folder, *, lock=True, settings=""):
        """An `export` block, whose key files are written to `folder`."""
        (folder / "s3.access").write_text(self.access_key + "\n")
        (folder / "s3.secret").write_text(self.secret_key + "\n")
        terms = 'lock_mode = "COMPLIANCE"\n  retention = "1h"' if lock else ""
        return f"""
export "{name}" {{
  kind = "s3"
  endpoint = "{self.endpoint}"
  bucket = "{bucket}"
  path_style = true
  access_key_file = "{folder / "s3.access"}"
  secret_key_file = "{folder / "s3.secret"}"
  {terms}
  {settings}
}}
"""

    def versions(self, bucket, prefix=""):
        """S3's own items, without delete markers."""
        pages = self.s3.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix)
        return [version for page in pages for version in page.get("Versions", ())]

    def read(self, bucket, key):
        return self.s3.get_object(Bucket=bucket, Key=key)["Body"].read()
