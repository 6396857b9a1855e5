"""Presidio's recognizers, set up to stay offline and never to give up in silence."""

from collections.abc import Sequence

from presidio_analyzer import EntityRecognizer, pattern_recognizer
from presidio_analyzer.predefined_recognizers import EmailRecognizer
from presidio_analyzer.predefined_recognizers.generic import iban_recognizer
from tldextract import TLDExtract

# Presidio reports nothing found when a pattern times out. The worker's deadline is an error.
for _module in (pattern_recognizer, iban_recognizer):
    vars(_module)["REGEX_TIMEOUT_SECONDS"] = None

_PRIVATE_SUFFIXES = ("corp", "example", "internal", "intranet", "lan", "local", "test")
_split_domain = TLDExtract(cache_dir=None, suffix_list_urls=(), extra_suffixes=_PRIVATE_SUFFIXES)


class OfflineEmailRecognizer(EmailRecognizer):
    """Uses the bundled list of public suffixes, which the original would download."""

    def validate_result(self, pattern_text: str) -> bool:
        return bool(_split_domain(pattern_text).fqdn)


def recognized(recognizer: EntityRecognizer, window: str) -> Sequence[tuple[int, int]]:
    """The spans that a recognizer accepts in a short text."""
    # These recognizers read no linguistic features, whatever their base class declares.
    results = recognizer.analyze(window, recognizer.supported_entities, None)  # type: ignore[arg-type]
    return [(result.start, result.end) for result in results]
