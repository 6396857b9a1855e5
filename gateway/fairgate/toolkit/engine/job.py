"""One HTTP request's sequences, and the tokens that the runner hands to its handler."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fairgate.toolkit.engine.script import Script
from fairgate.toolkit.engine.sequence import Sequence


@dataclass(eq=False, slots=True)
class Choice:
    """One answer of a request: a sequence, and the text that it will say."""

    index: int
    sequence: Sequence
    script: Script
    pays_for_prompt: bool  # only the first of a prompt's `n` choices does
    generated: int = 0  # behind the sequence's own count while a step is taking its time


class Token(NamedTuple):
    """One output token of a choice."""

    choice: Choice
    number: int  # within its choice, from 1

    @property
    def text(self) -> str:
        return self.choice.script.token(self.number - 1)

    @property
    def last(self) -> bool:
        return self.number == self.choice.script.length


class Usage(NamedTuple):
    prompt: int
    output: int
    cache_read: int
    cache_written: int


@dataclass(frozen=True, slots=True)
class Tally:
    """What the engine did for one request, whether or not anybody received it."""

    id: str
    salt: str | None
    prompt_end: str  # by which a client knows its request, if a gateway gave it the id
    read: int  # prompt tokens, cached ones included, and each once however often it was paused
    written: int
    pauses: int
    finished: bool
    ended: float  # Unix time


@dataclass(eq=False)
class Job:
    """A request's choices. The runner adds tokens, and the handler awaits them."""

    id: str
    model: str
    salt: str | None
    block_size: int
    choices: list[Choice]
    prompt_end: str = ""
    count_key: str = ""  # the gateway's, for the scheduler class's counts
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self._unfinished = len(self.choices)
        self._unread: deque[Token] = deque()
        self._changed = asyncio.Event()

    def add_token(self, choice: Choice) -> None:
        choice.generated += 1
        self._unread.append(Token(choice, choice.generated))
        self._changed.set()

    def finish_choice(self) -> None:
        self._unfinished -= 1
        self._changed.set()

    async def tokens(self) -> AsyncIterator[Token]:
        """Yields the tokens of all choices as they come, until the last has ended."""
        while self._unread or self._unfinished:
            if self._unread:
                yield self._unread.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()

    async def finished(self) -> None:
        async for _ in self.tokens():
            pass

    def tally(self) -> Tally:
        prompts = [choice.sequence for choice in self.choices if choice.pays_for_prompt]
        return Tally(
            self.id,
            self.salt,
            self.prompt_end,
            read=sum(min(max(each.computed, each.lost), each.prompt_tokens) for each in prompts),
            written=sum(choice.generated for choice in self.choices),
            pauses=sum(choice.sequence.preemptions for choice in self.choices),
            finished=not self._unfinished,
            ended=time.time(),
        )

    def usage(self) -> Usage:
        prompts = [choice.sequence for choice in self.choices if choice.pays_for_prompt]
        total = sum(each.prompt_tokens for each in prompts)
        read = sum(each.cached_tokens for each in prompts)
        cacheable = total - sum(each.prompt_tokens % self.block_size for each in prompts)
        return Usage(total, sum(each.generated for each in self.choices), read, cacheable - read)
