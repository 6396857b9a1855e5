"""Names of people and places, by the operator's spaCy pipeline.

It reads a sentence at a time, so that what it finds does not depend on where a stream was cut.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import tee
from pathlib import Path

import spacy

from fairgate_sidecars.guardrails.finders.rules import Hit

MAX_SENTENCE = 400

_CATEGORIES = {
    **dict.fromkeys(("PERSON", "PER", "PRS", "persName", "PS"), "person"),
    **dict.fromkeys(("GPE", "LOC", "LOCATION", "GPE_LOC", "placeName", "LC"), "location"),
}
_LETTER = re.compile(rb"[A-Za-z\xe0\xe1]")
# A full stop after a short or capitalised word may end a title or an initial instead.
_STOP = re.compile(r"(?=[\r\n])|[。\uff01\uff1f]|(?:[!?]|(?<=[a-z]{4})\.|(?<= [a-z]{3})\.)(?=\s)")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Names:
    def __init__(self, path: Path) -> None:
        try:
            self._nlp = spacy.load(path)
        except Exception as error:  # a pipeline's components raise what they like
            raise ValueError(f"spacy_model: cannot load {path}: {error}") from None
        labels = {label for each in self._nlp.pipe_labels.values() for label in each}
        if labels.isdisjoint(_CATEGORIES):
            raise ValueError(f"spacy_model: {path} labels neither people nor places")
        for unused in {"parser", "lemmatizer"} & set(self._nlp.pipe_names):
            self._nlp.disable_pipe(unused)

    def hits(self, text: str, view: bytes, start: int) -> Iterator[Hit]:
        sentences, to_read = tee(_sentences(text, view, start))
        texts = (_SURROGATE.sub("\ufffd", text[begin:end]) for begin, end, _ in to_read)
        # Outside a memory zone, the vocabulary keeps every word that it has met.
        with self._nlp.memory_zone():
            for (begin, end, _), doc in zip(
                sentences, self._nlp.pipe(texts, batch_size=64), strict=True
            ):
                yield Hit(begin, begin, end)
                for name in doc.ents:
                    if category := _CATEGORIES.get(name.label_):
                        yield Hit(begin, begin + name.start_char, begin + name.end_char, category)

    def open_from(self, text: str, view: bytes, start: int) -> int:
        still_open = (begin for begin, _, closed in _sentences(text, view, start) if not closed)
        return next(still_open, len(text))


def _sentences(text: str, view: bytes, start: int) -> Iterator[tuple[int, int, bool]]:
    while letter := _LETTER.search(view, start):
        begin, limit = letter.start(), letter.start() + MAX_SENTENCE
        if stop := _STOP.search(text, begin, limit):
            start = stop.end()
        elif limit > len(text):
            start = len(text)
        else:
            start = max(view.rfind(b" ", begin + MAX_SENTENCE // 2, limit), 0) or limit
        yield begin, start, bool(stop) or limit <= len(text)


load = cache(Names)
