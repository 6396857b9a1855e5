"""The request that is being served, whose id ties its answer, records and log lines together."""

from contextvars import ContextVar


class Serving:
    """Its id is cleared at its end, since tasks and sockets that it began live on."""

    __slots__ = ("id",)

    def __init__(self, request_id: str) -> None:
        self.id = request_id


serving: ContextVar[Serving | None] = ContextVar("serving", default=None)


def serving_id() -> str:
    """Empty outside a request."""
    request = serving.get()
    return request.id if request else ""
