import pytest

from fairgate.records.accounting.record import decode, encode
from tests.unit.records.accounting.samples import record

# Journals with lines like this one exist on disks. It must stay readable, so never edit it.
FIRST_FORMAT = (
    b'{"id":"req_000000000000","time_ms":1792022400000,"org":"north","team":"optics",'
    b'"key_id":"key_1","model":"small","pool":"gpus","upstream":"node1","route":"chat",'
    b'"status":200,"prompt_tokens":10,"completion_tokens":5,"cached_tokens":2,'
    b'"cache_write_tokens":0,"cost":100000000000,"unit":"gpu_hours","share_usage":1.0,'
    b'"latency_ms":12,"priority":0,"borrowed":false,"stream":true,"estimated":false}'
)


def test_lines_with_fewer_or_more_fields_are_read():
    newer = FIRST_FORMAT[:-1] + b',"colours":["a"]}'
    assert decode([FIRST_FORMAT, newer]) == ([record(), record()], [])


@pytest.mark.parametrize(
    "fault",
    [
        {"model": "\udcff"},
        {"pool": None},
        {"latency_ms": 1.5},
        {"prompt_tokens": -1},
        {"prompt_tokens": 2**31},
        {"cost": 2**63},
        {"share_usage": float("nan")},
        {"status": object()},
        {"tags": ("a,b",)},
        {"tags": ("a\n",)},
        {"tags": ("",)},
        {"tags": tuple("abcdefghijklmnopq")},
    ],
)
def test_a_faulty_record_costs_only_its_own_line(fault):
    good = [record(1, model="a\nb é"), record(3, cost=2**63 - 1, tags=("a", "b+c"))]
    records, unreadable = decode(encode([good[0], record(2, **fault), good[1]]).split(b"\n"))
    assert records == good
    assert len(unreadable) == 1
    assert b"req_000000000002" in unreadable[0]


def test_rubbish_is_returned_and_blank_lines_are_not():
    rubbish = [FIRST_FORMAT[:50], b"\0\0\0", b'{"id":"\xff"}', b"[]", b'{"x":' + b"[" * 100_000]
    assert decode([b"", *rubbish]) == ([], rubbish)
