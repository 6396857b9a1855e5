import gzip

import pytest

from fairgate.toolkit.replay import traces
from fairgate.toolkit.replay.traces import TraceError, lines, read_trace
from fairgate.toolkit.replay.workload import Request

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
FIRST = "2023-11-16 18:17:03.5000000,4808,10\n"
SECOND = "2023-11-16 18:17:05.7500000,110,0\n"
CSV = HEADER + FIRST + SECOND
JSONL = (
    '{"timestamp": 1000, "input_length": 4808, "output_length": 10}\n'
    '{"timestamp": 3250, "input_length": 110, "output_length": 0}\n'
)
CLEAN = [Request(0.0, 4808, 10), Request(2.25, 110, 0)]


@pytest.fixture
def read(tmp_path):
    def from_content(content, **options):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, **options)

    return from_content


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["csv", "jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\n").rstrip().encode(),
        lambda text: ("# caf\xe9\n" + text).encode("cp1252"),
        lambda text: text.upper().encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
)
def test_how_a_file_is_saved_makes_no_difference(read, text, save):
    assert read(save(text)) == CLEAN


@pytest.mark.parametrize(
    "text",
    [
        HEADER + SECOND + FIRST,
        HEADER + FIRST + "\ufeff" + HEADER + SECOND,
        CSV.replace(",", "\t"),
        "sep=;\nLast week\n;;\n" + CSV.replace(",", ";").replace(".", ",") + ";;\n",
        CSV.replace("4808", '"4,808"').replace("110", "110.0"),
        CSV.replace(",", ";").replace("4808", "4.808"),
        CSV.replace("2023-11-16", "16.11.2023"),
        CSV.replace("2023-11-16 18", "11/16/2023 6").replace("00000,", " PM,"),
        HEADER + "2023-11-16T18:17:03.5Z,4808,10\n2023-11-16T19:17:05.75+01:00,110,0",
        HEADER + "1700000000.5,4808,10\n1700000002750,110,0",
        'note, output_tokens, Context Tokens, time\n"a\nb", 10, 4808, 2023-11-16 23:59:59\n'
        ", 0, 110, 2023-11-17 00:00:01.25\n",
        JSONL.replace("4808", '"4808"').replace("3250", "3250.0").replace("}", ', "time": 7},'),
    ],
)
def test_other_spellings_give_the_same_requests(read, text):
    assert read(text) == CLEAN


@pytest.mark.parametrize("separator", ["\u00a0", "\u2019"])
def test_digits_grouped_in_a_windows_code_page_are_read(read, separator):
    text = CSV.replace(",", ";").replace("4808", f"4{separator}808")
    assert read(text.encode("cp1252")) == CLEAN


def test_block_ids_are_kept(read):
    line = '{"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [7, 9]}'
    assert read(line) == [Request(0.0, 600, 1, (7, 9))]


def test_the_limit_takes_the_earliest_and_speed_compresses_time(read):
    late = "2023-11-16 19:00:00,1,1\n"
    requests = read(HEADER + late + SECOND + FIRST, limit=2, speed=9)
    assert [(each.at, each.prompt) for each in requests] == [(0, 4808), (0.25, 110)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "trace: the file is empty"),
        (HEADER, "trace: it has a header but no requests"),
        ("Dear all,\nhello", "trace: not a trace"),
        (bytes(range(256)) * 4, "trace: not a trace"),
        (b"PK\x03\x04\x14\0", "trace: this is a workbook"),
        (gzip.compress(CSV.encode(), mtime=0)[:-12], "trace: the gzip data is damaged"),
        ("\ntime,ContextTokens\n", "trace:2: the header has no GeneratedTokens column"),
        ("time," + CSV, "trace:1: more than one column could be TIMESTAMP"),
        (CSV.replace("110", "n/a"), 'trace:3: in "ContextTokens", "n/a" is not a number'),
        (CSV.replace("110", "0"), "trace:3: .* not between 1 and"),
        (CSV.replace("110", "-1"), "trace:3: .* not a number"),
        (CSV.replace("110", "1.5"), "trace:3: .* not a number"),
        (CSV.replace("110", "1.000"), "trace:3: .* ambiguous"),
        (CSV.replace("4808", "4,808"), "trace:2: 4 cells, but the header has 3"),
        (CSV.replace(",10", ""), 'trace:2: "GeneratedTokens" has no value'),
        (CSV.replace("4808", '"4808'), "trace:2: a quoted cell is not closed"),
        (CSV.replace("2023-11-16", "01/02/2023"), "trace:2: .* day or month first"),
        (CSV.replace("11-16", "02-30"), "trace:2: .* not a time that exists"),
        (HEADER + "17:03.9,1,1", "trace:2: .* not a date with a time"),
        (HEADER + "45246.76,1,1", "trace:2: .* not a date with a time"),
        (JSONL[:-10], "trace:2: expected one whole JSON object"),
        (JSONL + "7", "trace:3: expected one whole JSON object"),
        ('{"a":' * 20_000, "trace:1: expected one whole JSON object"),
        (f"[{JSONL}]", "trace:1: .* unpacks an array"),
        (JSONL.replace("3250", '"nan"'), 'trace:2: in "timestamp", expected milliseconds'),
        (JSONL.replace("110", "1.125"), "trace:2: .* not a whole number"),
        (JSONL.replace("110", "true"), "trace:2: .* not a number"),
        (JSONL.replace("output_", ""), 'trace:1: "output_length" has no value'),
        (JSONL.replace("}", ', "hash_ids": ["a"]}'), "trace:1: .* not a list of integers"),
        (JSONL.replace("}", ', "hash_ids": [1, 2]}'), "trace:2: .* a block of 512"),
        (HEADER + "x" * 200_000, "trace:2: the line reaches"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


def test_what_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(TraceError, match="nothing: cannot read the trace: no such file"):
        read_trace(tmp_path / "nothing")
    with pytest.raises(TraceError, match="is a directory"):
        read_trace(tmp_path)


def test_requests_and_unpacked_text_are_bounded(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_REQUESTS", 1)
    with pytest.raises(TraceError, match="take fewer with --limit"):
        read(CSV)
    assert read(CSV, limit=1) == CLEAN[:1]
    monkeypatch.setattr(lines, "MAX_FILE_BYTES", 1000)
    with pytest.raises(TraceError, match="trace:1001: the text passes"):
        read(gzip.compress(b"\n" * 10_000))
