"""A configuration as a flat list of settings that may be kept for ever. No I/O."""

from collections.abc import Iterator
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from fairgate.audit.events import WITHHELD
from fairgate.config.fields import Field, fields_of, unwrap
from fairgate.config.schema import Address, BaseUrl, Block, Cidr, Config, SecretRef, Url

MAX_CHANGES = 1000

# By path: what is shown, and a digest that tells when something withheld has changed.
Settings = dict[str, tuple[Any, str]]

# Any other free text may be a prompt, a pattern for a secret or a person's address.
_HARMLESS = frozenset(
    [
        "name",
        "kind",
        "teams",
        "orgs",
        "model",
        "upstream_model",
        "pool",
        "require",
        "allowed",
        "header",
        "extra_fields",
        "media_hosts",
        "destination",
        "anchor",
        "bucket",
        "prefix",
        "region",
        "vault_prefix",
        "actions",
        "phone_regions",
    ]
)


def redacted(config: Config) -> Settings:
    return dict(_settings(config, ""))


def differences(old: Settings, new: Settings) -> dict[str, object]:
    paths = sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    changes = {
        path: {"before": old.get(path, (None,))[0], "after": new.get(path, (None,))[0]}
        for path in paths[:MAX_CHANGES]
    }
    more = len(paths) - len(changes)
    return {"changes": changes} | ({"more_changes": more} if more else {})


def _settings(block: Block, prefix: str) -> Iterator[tuple[str, tuple[Any, str]]]:
    for field in fields_of(type(block)).values():
        path, value = prefix + field.key, getattr(block, field.name)
        if value is None or value == () or field.key == "name":
            continue
        if field.block is None:
            yield path, (_shown(field, value), sha256(_text(value)).hexdigest()[:8])
        elif not field.repeated:
            yield from _settings(value, f"{path}.")
        else:
            labels = [getattr(each, "name", str(number)) for number, each in enumerate(value)]
            yield path, (labels, "")
            for label, each in zip(labels, value, strict=True):
                yield from _settings(each, f"{path}[{label}].")


def _shown(field: Field, value: object) -> object:
    if isinstance(value, tuple):
        return [_shown(field, item) for item in value]
    if isinstance(value, dict):
        return {name: _shown(field, item) for name, item in value.items()}
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, SecretRef):  # people paste the secret where its reference belongs
        return f"{value.kind}:{WITHHELD}"
    if isinstance(value, Address):
        return f"{value.host}:{value.port}"
    if isinstance(value, Decimal | Path):
        return _text(value).decode()
    kind, _ = unwrap(field.annotation)
    kind = unwrap(get_args(kind)[0])[0] if field.repeated else kind
    if kind in (Url, BaseUrl):  # a webhook's path is often its password
        url = urlsplit(str(value))
        origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        return origin if origin == value else f"{origin}/{WITHHELD}"
    is_harmless = kind is Cidr or get_origin(kind) is Literal or field.key in _HARMLESS
    return value if is_harmless and isinstance(value, str) else WITHHELD


def _text(value: object) -> bytes:
    value = value.target if isinstance(value, SecretRef) else value
    return str(value).encode(errors="backslashreplace")
