"""The multipart reader, on what no SDK would send."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairgate.wire.errors import ApiError
from fairgate.wire.forms import Upload, read_form, write_form

TYPE = "multipart/form-data; boundary=B"
OPENING = b'--B\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
FORM = OPENING + b"sound\r\n--B--\r\n"


@given(
    st.text().filter(lambda text: text[:1] != "\ufeff"), st.binary(min_size=1), st.integers(0, 3)
)
def test_what_is_written_is_read(text, data, steps):
    upload = Upload("a.wav", "audio/wav", b"\r\n--" * (16_350 * steps) + data)
    kind, pieces = write_form([("prompt", text)], upload)
    assert read_form(kind, b"".join(pieces), 10**6) == ({"prompt": [text]}, upload)


@given(st.integers(0, len(FORM)), st.integers(0, 9), st.binary(max_size=8))
def test_a_damaged_form_is_read_or_refused(at, cut, added):
    try:
        found = read_form(TYPE, FORM[:at] + added + FORM[at + cut :], 100)[1].data
    except ApiError as error:
        found = error.status == 400
    assert found


@pytest.mark.parametrize(
    "body",
    [
        FORM[:-6],
        b"\r\n" * 10**6 + FORM,
        OPENING + b"\r\n--B--x\r\n--B\rx" * 10**5,
        OPENING + b"x\r\n--B" + b" " * 10**6 + b"\r\n" + FORM,
        b"--B\r\n" + b"A: b\r\n" * 10**5 + b"\r\n" + FORM,
    ],
    ids=["cut short", "preamble", "near-boundaries", "padding", "headers"],
)
def test_endless_framing_is_refused(body):
    with pytest.raises(ApiError, match="not an acceptable form"):
        read_form(TYPE, body, 10**7)
