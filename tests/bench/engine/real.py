"""Two equal owners and a guest on a real vLLM that is short of step time and of KV blocks."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.bench.fairness.setting import Result
from tests.support import vllm
from tests.support.processes import FAIRGATE
from tests.support.waiting import until

from .load import HALVES, Answer, ask, closed_loops, gateway_for, prompt, whole

STEP_TOKENS = 256
FLAGS = [
    "--max-num-seqs=4",
    f"--max-num-batched-tokens={STEP_TOKENS}",
    "--num-gpu-blocks-override=21",  # of 128 tokens
]
SHORT, LONG = (prompt(16), 40), (prompt(640, 1), 4)  # the owner's
READER = (prompt(6 * STEP_TOKENS, 2), 4)
FILLERS = [(prompt(1030, 3), 240), (prompt(1030, 4), 240)]  # 9 to 10 blocks each
TURNS, PAUSE = 12, 0.7


def run(folder, control):
    subprocess.run([*FAIRGATE, "vllm-plugin", "-o", folder], check=True, capture_output=True)
    yield from _on_engine(folder, [*vllm.WITH_THE_CLASS], "the class", "target")
    if control:
        shutil.copy(control, folder / "fairgate_scheduler.py")
        yield from _on_engine(folder, vllm.WITH_THE_CLASS[:1], control.name, "control")
    else:
        yield from _on_engine(folder, [], "stock vLLM", "control", 'reclaim = "engine"')


def _on_engine(folder, flags, name, role, pool=""):
    engine = vllm.RealVllm(folder / "vllm.log", *FLAGS, *flags, env={"PYTHONPATH": str(folder)})
    with gateway_for(engine, folder / role, 4, pool, orgs=HALVES) as gateway:
        bench = _Bench(gateway, name, role)
        yield from bench.beside_a_reader("guests", "a borrower", role)
        yield from bench.beside_a_reader("b1", "the other owner", "aside")
        yield from bench.beside_a_full_cache()
        cancelled = gateway.metric("reclaims_total")
        yield Result(f"{name}: calls cancelled", f"{cancelled:.0f}", not cancelled)
        assert "Traceback" not in engine.output(), engine.output()


class _Bench:
    def __init__(self, gateway, name, role):
        self._gateway, self._name, self._role = gateway, name, role
        self._ask("a1", LONG)  # the first step of each shape is slow
        self._short = [self._ask("a1", SHORT) for _ in range(5)]
        self._long = [self._ask("a1", LONG) for _ in range(5)]
        self._reader = [self._ask("guests", READER) for _ in range(3)]
        # Steps get longer as the context does, so a prompt's last one is its longest.
        shorter = (READER[0][:-STEP_TOKENS], 1)
        all_but_one = median(self._ask("guests", shorter).first_token for _ in range(3))
        self._full_step = _first_token(self._reader) - all_but_one

    def _ask(self, team, request):
        return ask(self._gateway, team, *request)

    def beside_a_reader(self, team, who, role):
        with closed_loops(self._gateway, team, 1, lambda _: READER) as reads:
            began, turns = time.monotonic(), []
            for _ in range(TURNS):
                time.sleep(PAUSE)
                turns.append(self._ask("a1", SHORT))
            ended = time.monotonic()
        case = f"{self._name}, {who} reads long prompts"
        gap, idle_gap = (median(g for a in each for g in a.gaps) for each in (turns, self._short))
        figures = f"{gap:.3f} s, against {idle_gap:.3f} s idle: {gap / idle_gap:.2f}x"
        yield Result(f"{case}: median gap", figures, gap <= 2.2 * idle_gap, role)
        slowest, idle = max(each.first_token for each in turns), _first_token(self._short)
        figures = (
            f"median {_first_token(turns):.2f} s, at most {slowest:.2f} s; "
            f"idle {idle:.2f} s, and a full step {self._full_step:.2f} s"
        )
        # The step that is under way when an owner comes cannot be cut short.
        yield Result(f"{case}: first token", figures, slowest <= idle + self._full_step, role)
        done = whole(reads, began, ended)
        last = done[-1].times[-1] - began
        alone = len(READER[0]) / median(each.times[-1] - each.began for each in self._reader)
        rate = len(done) * len(READER[0]) / last
        total = rate + sum(sum(each.usage) for each in turns) / (ended - began)
        figures = (
            f"the reader {rate:.0f} tokens/s, against {alone:.0f} alone; "
            f"the owner {TURNS / (ended - began) * 60:.1f} answers a minute; "
            f"the engine {total:.0f} tokens/s"
        )
        yield Result(f"{case}: throughput", figures, True, "aside")
        pairs = [(a, self._short[0]) for a in turns] + [(a, self._reader[0]) for a in done]
        yield _undisturbed(f"{case}: answers", pairs)

    def beside_a_full_cache(self):
        expected = [self._ask("b1", filler) for filler in FILLERS]
        turns, pairs, took = [], [], []
        for _ in range(3):
            turn, fillers = self._fill_and_ask()
            turns.append(turn)
            pairs += [(turn, self._long[0]), *zip(fillers, expected, strict=True)]
            took.append(max(each.times[-1] for each in fillers) - fillers[0].began)
        case = f"{self._name}, the other owner fills the KV cache"
        slowest, idle = max(each.first_token for each in turns), _first_token(self._long)
        waits = ", ".join(f"{each.first_token:.2f}" for each in turns)
        figures = f"{waits} s, against {idle:.2f} s idle: at most {slowest / idle:.2f}x"
        yield Result(f"{case}: first token", figures, slowest <= 1.3 * idle, self._role)
        figures = f"its two requests end after {median(took):.1f} s"
        yield Result(f"{case}: the other owner", figures, True, "aside")
        yield _undisturbed(f"{case}: answers", pairs)

    def _fill_and_ask(self):
        gateway, fillers = self._gateway, [Answer() for _ in FILLERS]
        with ThreadPoolExecutor(len(FILLERS)) as threads:
            reads = [
                threads.submit(answer.read, gateway, gateway.new_key("b1")["key"], *request)
                for answer, request in zip(fillers, FILLERS, strict=True)
            ]
            until(lambda: all(len(each.times) >= 5 for each in fillers), "the fillers", 120)
            turn = self._ask("a1", LONG)
        return turn, [read.result() for read in reads]


def _first_token(answers):
    return median(each.first_token for each in answers)


def _undisturbed(case, pairs):
    same = sum((got.text, got.usage) == (due.text, due.usage) for got, due in pairs)
    figures = f"{same} of {len(pairs)} have the text and usage of an undisturbed one"
    return Result(case, figures, same == len(pairs))
