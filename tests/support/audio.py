"""Sound to transcribe."""

import io
import wave


def tone(seconds, hertz=16_000):
    """A WAV file of a square wave, in mono."""
    period = b"\x00\x20" * 20 + b"\x00\xe0" * 20
    size, file = 2 * round(seconds * hertz), io.BytesIO()
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 2, hertz, 0, "NONE", ""))
        audio.writeframes((period * (size // len(period) + 1))[:size])
    return file.getvalue()
