import pytest
from msgspec import Raw
from msgspec.json import encode

from fairgate.wire.usage import MessagesUsage, Usage, chat_usage


@pytest.mark.parametrize(
    ("start", "delta", "total"),
    [
        ((8834, None), (18, 8831), Usage(8849, 7, 8831)),
        ((9, 1), (9, 1), Usage(10, 7, 1)),
        ((9, 1), (None, None), Usage(10, 7, 1)),
    ],
)
def test_later_counts_of_a_messages_stream_replace_earlier_ones(start, delta, total):
    counts = MessagesUsage()
    for (prompt, cached), output in ((start, 0), (delta, 7)):
        usage = {"input_tokens": prompt, "cache_read_input_tokens": cached, "output_tokens": output}
        counts.restate(Raw(encode(usage)))
    assert counts.total() == total


def test_no_more_is_cached_than_was_sent():
    raw = Raw(b'{"prompt_tokens":5,"prompt_tokens_details":{"cached_tokens":9}}')
    assert chat_usage(raw) == Usage(5, 0, 5)
