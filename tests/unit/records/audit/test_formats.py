"""The released formats: the example on the docs page, segments, and keys as people keep them."""

import base64
import gzip
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairgate.infra.config.schema import SecretRef
from fairgate.infra.config.secrets import SecretError
from fairgate.infra.config.signing_keys import SigningKey, parse_public_key, read_signing_key
from fairgate.records.audit import formats
from fairgate.records.audit.formats import ORIGIN, Entry, decode_checkpoint, entry_hash

PAGE = (Path(__file__).parents[4] / "docs" / "audit.md").read_text("utf-8")
# RFC 8032, section 7.1, test 1.
SEED = bytes.fromhex("9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60")
PUBLIC = bytes.fromhex("d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a")


def entry(seq=1, actor="", target="", detail="null"):
    return Entry(seq, 0, "tool", "x", "", actor, target, "", "", "", "", 0, detail)


def pack(entries, page):
    packer, pages = formats.Packer(), range(0, len(entries), page)
    return [*(one for n in pages for one in packer.add(entries[n : n + page])), *packer.finish()]


def test_the_documented_entry_and_checkpoint_match_the_code():
    line, signed = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    ((_, packed, _),) = pack(formats.unpack(gzip.compress(line.encode())), 1)
    assert gzip.decompress(packed).decode() == line
    checkpoint = decode_checkpoint(signed)
    assert (checkpoint.is_genuine, checkpoint.encode().decode()) == (True, signed)
    assert entry_hash(ORIGIN, formats.unpack(packed)[0]) == checkpoint.hash


@given(st.text(min_size=1), st.text())
def test_text_cannot_move_from_one_field_to_the_next(actor, target):
    moved = entry(actor=actor[:-1], target=actor[-1] + target)
    assert entry_hash(ORIGIN, entry(actor=actor, target=target)) != entry_hash(ORIGIN, moved)


@pytest.mark.parametrize(("count", "size", "pieces"), [(20_001, 1, 3), (20, 250_000, 2)])
def test_segments_are_bounded_and_the_same_however_they_were_read(count, size, pieces):
    entries = [entry(seq, detail="x" * size) for seq in range(1, count + 1)]
    packed = pack(entries, 500)
    assert (len(packed), packed) == (pieces, pack(entries, 7))
    assert [each for _, body, _ in packed for each in formats.unpack(body)] == entries
    assert {body[4:8] for _, body, _ in packed} == {bytes(4)}  # gzip's time


def test_nothing_can_hide_behind_a_segment():
    ((_, body, _),) = pack([entry()], 1)
    for changed in (body + body, body[:-1]):
        with pytest.raises(ValueError, match="exactly one"):
            formats.unpack(changed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", [SEED.hex(), base64.b64encode(SEED).decode(), SigningKey(SEED).pem()]
)
def test_a_signing_key_is_read_in_each_form(tmp_path, text, encoding):
    (tmp_path / "key").write_text(text + "\n", encoding, newline="\r\n")
    key = read_signing_key(SecretRef("file", str(tmp_path / "key")))
    assert key.public == base64.b64encode(PUBLIC).decode()


def test_a_public_key_is_read_in_each_form():
    plain = base64.b64encode(PUBLIC).decode()
    pem = f"-----BEGIN PUBLIC KEY-----\r\nMCowBQYDK2VwAyEA{plain}\r\n-----END PUBLIC KEY-----\r\n"
    forms = (plain, f" {plain.rstrip('=')}\n", PUBLIC.hex().upper(), pem)
    assert set(map(parse_public_key, forms)) == {plain}


@pytest.mark.parametrize("text", ["hunter2", "-----BEGIN PRIVATE KEY-----\nhunter2", "a" * 63])
def test_a_wrong_signing_key_is_refused_without_being_shown(tmp_path, text):
    (tmp_path / "key").write_text(text)
    with pytest.raises(SecretError, match="not an Ed25519") as refusal:
        read_signing_key(SecretRef("file", str(tmp_path / "key")))
    assert text not in str(refusal.value)
