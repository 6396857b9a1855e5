"""A server's TLS context, whose certificate can be replaced while it listens."""

import logging
import ssl
from typing import Any

from fairgate.config.schema import Tls

log = logging.getLogger("fairgate")


class Certificates(ssl.SSLContext):
    """Hands each new connection to the context of the newest good pair.

    Loading into one context would not do: a bad key is noticed after its certificate is in use.
    """

    _current: ssl.SSLContext

    @classmethod
    def load(cls, tls: Tls) -> "Certificates":
        certificates = cls(ssl.PROTOCOL_TLS_SERVER)
        certificates._current = _context(tls)
        return certificates

    def renew(self, tls: Tls) -> None:
        try:
            self._current = _context(tls)
        except OSError as error:
            log.error("cannot use %s and its key, so the old pair stays: %s", tls.cert_file, error)

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._current.wrap_bio(*arguments, **options)


def _context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # Without a password, OpenSSL would stop and ask for one on the terminal.
    context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    context.set_alpn_protocols(["http/1.1"])
    return context
