"""The cases that run on `fairgate engine`. Each control is the engine without `--reclaim`."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.bench.fairness.setting import Result
from tests.support.processes import SimulatedEngine
from tests.support.waiting import until

from .load import HALVES, Answer, ask, closed_loops, gateway_for, prompt, whole

SECONDS = 20
NOTHING_BACK = 'reclaim = "engine"'
ENGINES = {"target": "The class", "control": "No class"}
_serials = count()


def run(folder):
    def pool(*flags, slots, settings="", **options):
        place = folder / str(next(_serials))
        flags = (f"--slots={slots}", "--step-seconds=0.03", *flags)
        engine = SimulatedEngine(place.with_suffix(".log"), *flags)
        return gateway_for(engine, place, slots, settings, **options)

    for role, flags, settings in (("target", ["--reclaim"], ""), ("control", [], NOTHING_BACK)):
        with pool(*flags, slots=16, settings=settings) as gateway:
            yield step_time(gateway, role)
        with pool(*flags, "--kv-blocks=2048", slots=8, settings=settings, orgs=HALVES) as gateway:
            yield full_cache(gateway, role)
    for role, settings in (("target", ""), ("control", NOTHING_BACK)):
        with pool(slots=16, settings=settings) as gateway:
            wait, cancelled = all_borrowed(gateway)
        case = f"No class, {settings or 'default settings'}: every slot borrowed"
        yield Result(case, f"answered in {wait:.1f} s; {cancelled} cancelled", wait < 8, role)
    for role, settings in (("target", ""), ("control", 'reclaim = "cancel"')):
        with pool("--reclaim", slots=16, settings=settings) as gateway:
            wait, cancelled = all_borrowed(gateway, length=250)
        case = f"The class, {settings or 'default settings'}: an unstreamed answer of 7.5 s"
        yield Result(case, f"answered in {wait:.1f} s; {cancelled} cancelled", not cancelled, role)


def step_time(gateway, role):
    def answers_in_a_while():
        with closed_loops(gateway, "a1", 13, lambda serial: (prompt(50, serial), 20)) as answers:
            began = time.monotonic()
            time.sleep(SECONDS)
        return len(whole(answers, began, began + SECONDS))

    alone, long = answers_in_a_while(), prompt(100_000)
    with closed_loops(gateway, "b1", 3, lambda _: (long, 4)) as reads:
        beside, answered = answers_in_a_while(), len(whole(reads))
    case = f"{ENGINES[role]}: the owner of 13 beside 100,000-token prompts"
    figures = f"{beside} answers, against {alone} alone: {beside / alone:.0%}; {answered} long ones"
    return Result(case, figures, beside >= 0.7 * alone and answered > 0, role)


def full_cache(gateway, role):
    idle = ask(gateway, "a1", prompt(8000), 4).first_token
    fillers = [Answer() for _ in range(4)]
    with ThreadPoolExecutor(len(fillers)) as threads:
        for each in fillers:
            threads.submit(each.read, gateway, gateway.new_key("b1")["key"], prompt(7000), 200)
        until(lambda: all(each.times for each in fillers), "the fillers")
        wait = ask(gateway, "a1", prompt(8000), 4).first_token
    assert [each.usage for each in fillers] == [(7000, 200)] * len(fillers)
    case = f"{ENGINES[role]}: an 8,000-token prompt while the other owner fills the KV cache"
    return Result(case, f"{wait:.2f} s, against {idle:.2f} s idle", wait < idle + 1, role)


def all_borrowed(gateway, length=4):
    """How long the owner's unstreamed answer takes, and how many borrowers are cancelled."""
    with closed_loops(gateway, "b1", 16, lambda serial: (prompt(50, serial), 500)) as answers:
        until(lambda: sum(bool(each.times) for each in answers) == 16, "the borrowers")
        began = time.monotonic()
        body = {"model": "m", "prompt": f"[tokens={length}]", "max_tokens": length}
        assert gateway.post("/v1/completions", body).is_success
        return time.monotonic() - began, int(gateway.metric("reclaims_total"))
