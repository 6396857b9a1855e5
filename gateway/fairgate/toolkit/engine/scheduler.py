"""vLLM's scheduler, without a model and without a clock.

Every step follows these rules:

1. Running sequences share the token budget first, in the order they were admitted. A prompt
   longer than what is left of the budget is read in chunks.
2. If one of them needs a block and none is free, the running sequence with the largest
   (priority, arrival) is preempted. It keeps its output and its rank, and waits again.
3. Unless that happened, waiting sequences are admitted by smallest (priority, arrival), until
   the budget is spent or the first in line lacks a slot or blocks. Nobody passes it, and nobody
   is evicted for it.
4. With `reclaim`, the rules of Fairgate's scheduler class first say who pauses, who may be
   admitted, and how much of each prompt may be read.
"""

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from fairgate.toolkit.engine.blocks import BlockPool
from fairgate.toolkit.engine.sequence import Sequence, Step, Timing
from fairgate.toolkit.engine.sharing import Sharing

_rank = attrgetter("rank")


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    """An engine's sizes and its policy."""

    slots: int = 16
    kv_blocks: int = 65_536
    block_size: int = 16
    token_budget: int = 8192
    by_priority: bool = True  # off: first come, first served, and `reclaim` has no effect
    reclaim: bool = False

    def __post_init__(self) -> None:
        if min(self.slots, self.kv_blocks, self.block_size) < 1:
            raise ValueError("slots, KV blocks and the block size must be at least 1")
        if self.token_budget < self.slots:
            raise ValueError("the token budget must allow one token for each slot")


class _Batch:
    """The tokens that each sequence is to compute in the step being planned."""

    __slots__ = ("budget", "caps", "chunks")

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.caps: dict[Sequence, int] = {}
        self.chunks: dict[Sequence, int] = {}

    def room_for(self, sequence: Sequence) -> int:
        left = sequence.length - sequence.computed
        return min(left, self.budget, self.caps.get(sequence, left))


class Scheduler:
    """The running and the waiting sequences of one rank, and its KV cache."""

    def __init__(self, config: SchedulerConfig, timing: Timing | None = None) -> None:
        self.config = config
        self.timing = timing or Timing()
        self.pool = BlockPool(config.kv_blocks, config.block_size)
        self.running: list[Sequence] = []  # in order of admission
        self.waiting: list[Sequence] = []  # sorted rather than a heap, to make aborts cheap
        self.sharing: Sharing | None = None
        if config.reclaim and config.by_priority:
            self.sharing = Sharing(self.pool, config.slots, config.token_budget)
        self.held_back = 0  # waiting sequences that the rules kept out of the last step
        self._arrivals = count(1)
        # Whether the rules' last plan holds for steps that only decode. None: they made none.
        self._settled: bool | None = False

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. One that could not finish even alone is a ValueError."""
        # The last output token is never fed back, so it needs no room.
        longest = sequence.prompt_tokens + max(0, sequence.output_tokens - 1)
        if self.pool.blocks_for(longest) > self.pool.capacity:
            raise ValueError(f"{longest} tokens do not fit in the KV cache")
        del sequence.hashes[sequence.prompt_tokens // self.config.block_size :]
        sequence.rank = (sequence.priority if self.config.by_priority else 0, next(self._arrivals))
        insort(self.waiting, sequence, key=_rank)
        self._settled = False

    def abort(self, sequence: Sequence) -> bool:
        """Drop a sequence wherever it is. False if it had ended already."""
        self._settled = False
        if sequence in self.running:
            self._remove(sequence)
            return True
        place = bisect_left(self.waiting, sequence.rank, key=_rank)
        if self.waiting[place : place + 1] != [sequence]:
            return False
        del self.waiting[place]
        return True

    def step(self) -> Step:
        step, batch = Step(), _Batch(self.config.token_budget)
        queue = self._follow_rules(batch, step)
        self._plan_running(batch, step)
        if len(step.preempted) == step.reclaimed:
            self._admit_waiting(queue, batch, step)
        for sequence, tokens in batch.chunks.items():
            self._compute(sequence, tokens, step)
        if self.sharing:
            self.sharing.note_step(batch.chunks, self.timing.seconds(step))
        for sequence in step.finished:
            self._remove(sequence)
        return step

    def advance(self, max_steps: int) -> Step:
        """Take at least one step and at most `max_steps`, with the outcome of as many `step()`s.

        Several are taken only while all they do is decode. They end with the first finish, or
        just before blocks run out.
        """
        steps = self.quiet_steps(max_steps)
        if steps < 2:
            return self.step()
        for sequence in self.running:
            sequence.computed += steps
            sequence.generated += steps
            self.pool.grow(sequence, sequence.computed)
        finished = [each for each in self.running if each.generated == each.output_tokens]
        step = Step(steps, produced=self.running.copy(), finished=finished)
        if self.sharing:
            self.sharing.note_decoding(self.running, self.timing.seconds(step), steps)
        for sequence in finished:
            self._remove(sequence)
        return step

    def _follow_rules(self, batch: _Batch, step: Step) -> list[Sequence]:
        """Pauses and limits whom the rules say. Returns the sequences that may be admitted."""
        plan = self.sharing.plan(self.running, self.waiting) if self.sharing else None
        self._settled, self.held_back = plan.settled if plan else None, 0
        if plan is None:
            return self.waiting[: self.config.slots]
        for victim in plan.pause:
            self._preempt(victim.request, batch, step)
        step.reclaimed = len(plan.pause)
        batch.caps = {work.request: n for work, n in plan.tokens.items() if n < work.unread}
        self.held_back = len(self.waiting) - len(plan.start)
        return sorted((work.request for work in plan.start), key=_rank)

    def _plan_running(self, batch: _Batch, step: Step) -> None:
        block_size = self.config.block_size
        for sequence in self.running.copy():
            if not batch.budget:
                return
            if sequence in step.preempted:
                continue
            if not (tokens := batch.room_for(sequence)):
                continue
            end = sequence.computed + tokens
            while end > sequence.blocks * block_size and not self.pool.grow(sequence, end):
                victim = max(self.running, key=_rank)
                self._preempt(victim, batch, step)
                if victim is sequence:
                    return  # as in vLLM, those after it sit this step out
            batch.chunks[sequence] = tokens
            batch.budget -= tokens

    def _admit_waiting(self, queue: list[Sequence], batch: _Batch, step: Step) -> None:
        for sequence in queue:
            if not (batch.budget and self._has_room(sequence)):
                return
            self.waiting.remove(sequence)
            self._admit(sequence, batch)
            step.admitted.append(sequence)

    def _has_room(self, sequence: Sequence) -> bool:
        return len(self.running) < self.config.slots and self.pool.fits(sequence)

    def _admit(self, sequence: Sequence, batch: _Batch) -> None:
        sequence.computed = self.pool.attach_prefix(sequence)
        if not sequence.preemptions:
            sequence.cached_tokens = sequence.computed
        tokens = batch.room_for(sequence)
        self.pool.grow(sequence, sequence.computed + tokens)
        # Published before it is computed, so the next one admitted in this step can share it.
        self.pool.publish(sequence, sequence.computed + tokens)
        self.running.append(sequence)
        batch.chunks[sequence] = tokens
        batch.budget -= tokens

    def _compute(self, sequence: Sequence, tokens: int, step: Step) -> None:
        start = sequence.computed
        end = sequence.computed = start + tokens
        caught_up = end == sequence.length
        prefill = tokens - 1 if caught_up and sequence.generated else tokens
        if prefill:
            step.read[sequence] = prefill
            step.prefill_tokens += prefill
            step.recomputed_tokens += max(0, min(end, sequence.lost) - start)
            self.pool.publish(sequence, end)
        if not caught_up:
            return
        if sequence.output_tokens:
            sequence.generated += 1
            step.produced.append(sequence)
        if sequence.generated == sequence.output_tokens:
            step.finished.append(sequence)

    def _preempt(self, victim: Sequence, batch: _Batch, step: Step) -> None:
        batch.budget += batch.chunks.pop(victim, 0)
        # Its output is cached too, under names of its own: what survives is not recomputed.
        whole_blocks = victim.computed // self.config.block_size
        victim.hashes += [(victim.rank, index) for index in range(len(victim.hashes), whole_blocks)]
        self.pool.publish(victim, victim.computed)
        self._remove(victim)
        victim.lost = max(victim.lost, victim.computed)
        victim.computed = 0
        victim.preemptions += 1
        insort(self.waiting, victim, key=_rank)
        step.preempted.append(victim)

    def _remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        self._settled = False

    def quiet_steps(self, limit: int) -> int:
        """How many steps from now, up to `limit`, will only decode."""
        running, pool = self.running, self.pool
        if limit < 2 or not running or not all(each.decoding for each in running):
            return 0
        if self.sharing and self._settled is False:
            return 0
        # Decoding only ever takes room, so a head that is stuck now is stuck until a finish.
        if self.waiting and not self._settled and self._has_room(self.waiting[0]):
            return 0

        def growth(steps: int) -> int:
            return sum(pool.blocks_for(each.computed + steps) - each.blocks for each in running)

        steps = min(limit, *(each.output_tokens - each.generated for each in running))
        if growth(steps) <= pool.free:
            return steps
        return bisect_right(range(1, steps), pool.free, key=growth)
