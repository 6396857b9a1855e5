"""A verifier written from docs/audit.md. It imports nothing from the project."""

import base64
import gzip
import hashlib
import json

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

HASHED = "seq time_ms kind action change actor target org team request_id address_id status detail"
SIGNED = "format seq hash previous time_ms key next_key"


def verify(objects, public_key):
    """`objects` maps names to bytes. Returns the last signed entry, or raises."""
    hashes, previous = {}, bytes(32)
    for name in sorted(name for name in objects if name.startswith("audit/entries/")):
        for line in gzip.decompress(objects[name]).splitlines():
            entry, digest = json.loads(line), hashlib.sha256(b"\x00" + previous)
            for field in HASHED.split():
                raw = str(entry[field]).encode()
                digest.update(len(raw).to_bytes(8, "big") + raw)
            previous = digest.digest()
            assert (entry["v"], entry["seq"], entry["hash"]) == (1, len(hashes) + 1, previous.hex())
            hashes[entry["seq"]] = entry["hash"]
    signed = 0
    for name in sorted(name for name in objects if name.startswith("audit/checkpoints/")):
        checkpoint = json.loads(objects[name])
        message = "".join(f"{checkpoint[field]}\n" for field in SIGNED.split()).encode()
        key = Ed25519PublicKey.from_public_bytes(base64.b64decode(public_key))
        key.verify(base64.b64decode(checkpoint["signature"]), message)
        assert checkpoint["format"] == "fairgate-audit-checkpoint/v1"
        assert (checkpoint["previous"], checkpoint["hash"]) == (signed, hashes[checkpoint["seq"]])
        signed, public_key = checkpoint["seq"], checkpoint["next_key"] or public_key
    return signed
