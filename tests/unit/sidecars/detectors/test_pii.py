"""`pii`."""

import os
import subprocess
import sys

import pytest
import spacy
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.unit.sidecars.detectors.samples import PII, masked, streamed, whole

FOUND = {
    "EMAIL": [
        *(
            "a@example.org",
            "o'neil+tag@mail.example.co.uk",
            "josé@exämple.de",
            "root@corp.internal",
        ),
        *("jose\u0301@example.org", "иван@пример.рф", "用户@例子.中国", "bob\uff20example.com"),
    ],
    "PHONE": [
        *("+33 6 12 34 56 78", "+33\xa06\u202f12\xa034\xa056\xa078", "+14155550123"),
        *("+44 (0)20 7946 0018", "+1 (415) 555-0123", "+91 98765 43210", "+49 30 901820"),
        *(
            "(212) 555-0187",
            "212.555.0187",
            "415 555 0123",
            "555-123-4567",
            "1-800-555-0199 x12",
            "212\u2011555\u20110187",
        ),
        *("06 12 34 56 78", "06.12.34.56.78", "0612345678", "020 7946 0018", "030/9018200"),
    ],
    "CARD": [
        *("4111111111111111", "4111 1111 1111 1111", "5500-0000-0000-0004", "3782 822463 10005"),
        *("2223003122003222", "4111\xa01111\xa01111\xa01111", "\uff14" + "\uff11" * 15),
    ],
    "IBAN": [
        *("DE89370400440532013000", "FR14 2004 1010 0505 0001 3M02 606", "BE68 5390 0754 7034"),
        *("gb82 west 1234 5698 7654 32", "NO9386011117947", "GB29 NWBK 601613 31926819"),
    ],
    "IP": ["203.0.113.9", "192.168.1.1", "2001:db8::1", "2a01:e0a:1:2:3:4:5:6", "fe80::1"],
    "SSN": ["853-37-1694", "123-45-6789"],
    "NIR": ["2 55 08 14 168 025 38", "255081416802538", "1 85 05 2A 123 456 33"],
}


@pytest.mark.parametrize(("mask", "value"), [(m, v) for m, each in FOUND.items() for v in each])
def test_personal_data_is_masked_whole_wherever_it_stands(mask, value):
    for place in (
        "{}",
        "see {} from here.",
        "It is {}.",
        "'{}'",
        "😀\ud800 <{}>",
        "是\uff1a{}。",
        "a,{},b",
    ):
        assert masked(place.format(value), PII) == place.format(f"[{mask}]")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("请联系zhang@example.com谢谢", "请联系[EMAIL]谢谢"),
        ("To a@example.org.Thanks", "To [EMAIL].Thanks"),
        ("x\\nbob@example.org\\n212-555-0187\\n+33612345678", "x\\n[EMAIL]\\n[PHONE]\\n[PHONE]"),
        ("a." * 5000 + " @ bob@example.org", "a." * 5000 + " @ [EMAIL]"),
        ("4111 1111 1111 1111 123", "[CARD] 123"),
        ("2024 4111 1111 1111 1111 12/28", "2024 [CARD] 12/28"),
        ("4111 1111 1111 1111 5500 0000 0000 0004", "[CARD] [CARD]"),
        ("my card is 501864667909", "my card is [CARD]"),
        ("212-555-0187 212-555-0188", "[PHONE] [PHONE]"),
        ("+33 6 12 34 56 78 10 times", "[PHONE] 10 times"),
        ("Tél. : 467 3395, mobile 9876543210", "Tél. : [PHONE], mobile [PHONE]"),
        ("75005 Paris 01 44 27 44 27", "75005 Paris [PHONE]"),
        ("SSN: 853371694", "SSN: [SSN]"),
        ("userSsn=853371694 workPhone=9876543210", "userSsn=[SSN] workPhone=[PHONE]"),
        ("My number is 98765 43210", "My number is [PHONE]"),
        ("GET /?to=bob%40example.com&a=1", "GET /?to=[EMAIL]&a=1"),
        ("http://203.0.113.9:80/ [2001:db8::1]:80", "http://[IP]:80/ [[IP]]:80"),
        ("10.0.0.1-10.0.0.9 ip:2001:db8::1", "[IP]-[IP] ip:[IP]"),
    ],
    ids=lambda text: text[-20:],
)
def test_personal_data_is_told_from_the_text_beside_it(text, expected):
    assert masked(text, PII) == expected


@pytest.mark.parametrize(
    "code",
    [
        "git clone git@github.com:a/b.git; ssh://deploy@host.example.org/a; noreply@example.com",
        "react@18.2.0 icon@2x.png actions/checkout@v4 +@pytest.mark.skip x@self.data \\n@app.post",
        'version = "1.2.3.4"; a==4.8.0.76; lib-1.2.3.4.tar; Chrome/12.0.6.1; 1.3.6.1.4.1; §3.4.2.2',
        "127.0.0.1 0.0.0.0 255.255.255.0 10.0.0.0/8 192.168.1.0/24 ::1 2001:db8::/32",
        "a[::2] b[100::2] std::vector dead::beef 12:30:45 00:1a:2b:3c:4d:5e",
        "2024-01-15 10:30:00, 15.01.2024, 1700000000, 1700000000000, 1700000000000004",
        "message at 2024-01-15 10:30, call took 1234.5678 ms, office 1998-2004",
        "0.4111111111111111 +35236450.6 4294967295 2147483647 123456789 0123456789 1 000 000",
        "550e8400-e29b-41d4-a716-446655440000 00000000-0000-0000-0000-000000000000",
        "4111111111111112 DE89370400440532013001 255081416802539 000-12-3456",
        "@@ -120,7 +1204,8 @@ 100 200 3000 4000 [1024, 2048, 4096] 08 09 10 11 12 13 14 15",
    ],
    ids=lambda code: code[:20],
)
def test_numbers_and_names_in_programs_are_no_personal_data(code):
    assert masked(code, PII) == code


def test_regions_add_numbers_without_a_trunk_prefix():
    assert masked("612 34 56 78", PII) == "612 34 56 78"
    assert masked("612 34 56 78", replace(PII, phone_regions=("ES",))) == "[PHONE]"


def test_a_lenient_category_does_not_hide_a_strict_one():
    guardrail = replace(PII, actions={"email": "log", "card": "block", "ip": "allow"})
    found = whole("4111111111111111@example.org 203.0.113.9", guardrail)
    assert {category for _, category, _, _ in found} == {"email", "card"}


def test_presidio_needs_no_network_and_has_no_time_out_of_its_own():
    program = """
import sys
from tests.unit.sidecars.detectors.samples import PII, masked
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(1))
print(masked("a@example.org DE89370400440532013000 203.0.113.9", PII))
"""
    environment = os.environ | {"REGEX_TIMEOUT_SECONDS": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.stdout == b"[EMAIL] [IBAN] [IP]\n", done.stderr


def pipeline(folder, **names):
    nlp = spacy.blank("en")
    patterns = [{"label": label, "pattern": name} for label, name in names.items()]
    nlp.add_pipe("entity_ruler").add_patterns(patterns)
    nlp.to_disk(folder)
    return replace(PII, spacy_model=folder)


@pytest.fixture(scope="module")
def with_names(tmp_path_factory):
    return pipeline(
        tmp_path_factory.mktemp("spacy"), PERSON="Ada K. Lovelace", GPE="Paris", ORG="IBM"
    )


def test_a_spacy_pipeline_finds_names_and_places(with_names):
    text = "😀\ud800 Ada K. Lovelace left IBM for Paris.\nWrite to ada@example.org"
    assert (
        masked(text, with_names) == "😀\ud800 [PERSON] left IBM for [LOCATION].\nWrite to [EMAIL]"
    )
    assert masked("Paris", replace(with_names, actions={"location": "allow"})) == "Paris"


WORDS = [
    "Ada K. Lovelace",
    "Ada",
    "Paris",
    " ",
    " went. ",
    "\n",
    "?",
    "a@b.org",
    "so on " * 33,
    "7",
]


@settings(max_examples=60, deadline=None)
@given(text=st.lists(st.sampled_from(WORDS), max_size=16).map("".join), data=st.data())
def test_cuts_never_change_the_names(with_names, text, data):
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=5))
    assert streamed(text, cuts, with_names)[0] == whole(text, with_names)


def test_a_pipeline_that_could_find_nothing_is_refused(tmp_path):
    with pytest.raises(ValueError, match="neither people nor places"):
        masked("", pipeline(tmp_path, ORG="IBM"))
