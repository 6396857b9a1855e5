"""Checks that the secrets and certificates a configuration refers to are there and usable."""

import ssl
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NoReturn

from fairgate.config.fields import Field, fields_of
from fairgate.config.findings import Findings
from fairgate.config.schema import MIB, Block, Config, SecretRef, Tls
from fairgate.config.secrets import SecretError, read_secret, read_secret_bytes
from fairgate.config.text import Unreadable, read_regular

MIN_SALT_KEY_BYTES = 32
ADVISED_MASTER_KEY_BYTES = 16

_MAX_PEM_BYTES = 4 * MIB
_SENT_IN_HEADERS = ("master_key_file", "metrics_token_file", "key_file")
_CERTIFICATES = ("ca_file", "cert_file")


def check_files(config: Config, findings: Findings) -> None:
    # Hundreds of upstreams can share one bundle, which is slow to load.
    certificate_problem = cache(_certificate_problem)
    for block, field, value in _settings(config):
        problem = None
        if isinstance(value, SecretRef):
            problem = _secret_problem(field.key, value)
        elif isinstance(value, Path) and field.key in _CERTIFICATES:
            problem = certificate_problem(value)
        elif isinstance(block, Tls) and isinstance(value, Path):
            problem = _file_problem(value)
            if not problem and findings.sure(block, "cert_file"):
                problem = None if certificate_problem(block.cert_file) else _key_problem(block)
        if problem:
            findings.error(block, field.name, f"{field.key}: {problem}")
    _weak_master_key(config, findings)


def _settings(block: Block) -> Iterator[tuple[Block, Field, object]]:
    """Every value in the configuration, a list's items one by one."""
    for field in fields_of(type(block)).values():
        value = getattr(block, field.name)
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Block):
                yield from _settings(item)
            else:
                yield block, field, item


def _secret_problem(key: str, ref: SecretRef) -> str | None:
    try:
        if key == "cache_salt_key_file":
            size = len(read_secret_bytes(ref))
            if size < MIN_SALT_KEY_BYTES:
                return f"the key has {size} bytes, but needs at least {MIN_SALT_KEY_BYTES}"
            return None
        secret = read_secret(ref)
    except SecretError as error:
        return str(error)
    if key in _SENT_IN_HEADERS and not (secret.isascii() and secret.isprintable()):
        return "the key goes into an HTTP header, so it must be one line of printable ASCII"
    return None


def _weak_master_key(config: Config, findings: Findings) -> None:
    if not findings.sure(config, "master_key_file"):
        return
    try:
        size = len(read_secret(config.master_key_file))
    except SecretError:
        return  # reported with the other secrets
    if size < ADVISED_MASTER_KEY_BYTES:
        message = f"the master key is under {ADVISED_MASTER_KEY_BYTES} bytes and could be guessed"
        findings.warn(config, "master_key_file", message)


def _file_problem(path: Path) -> str | None:
    try:
        read_regular(path, _MAX_PEM_BYTES)
    except Unreadable as error:
        return f"cannot read {path}: {error}"
    return None


def _certificate_problem(path: Path) -> str | None:
    if problem := _file_problem(path):
        return problem
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        return f"{path} holds no certificate in PEM format"
    return None


def _key_problem(tls: Tls) -> str | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password=_refuse_passphrase)
    except Unreadable as error:
        return f"cannot read {tls.key_file}: {error}"
    except OSError as error:
        cause = getattr(error, "reason", None)
        detail = f" ({cause.lower().replace('_', ' ')})" if cause else ""
        return f"{tls.key_file} is not a usable PEM private key for cert_file{detail}"
    return None


def _refuse_passphrase() -> NoReturn:
    # Without a callback, OpenSSL would stop and ask on the terminal.
    raise Unreadable("the key is protected by a passphrase")
