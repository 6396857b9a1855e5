"""The scheduler class for vLLM, on a stand-in that `just test-vllm` compares with vLLM."""

import ast
import copy
import logging
import sys
from types import SimpleNamespace

import pytest

from tests.e2e.admission.vllm import standin
from tests.e2e.admission.vllm.rig import (
    BLOCK,
    BORROWER,
    OWNER,
    SETUPS,
    SOURCE,
    Rig,
    Setup,
    label,
    plugin,
    replay,
)


def blocks(count):
    """The length of a prompt that takes so many blocks, with room to grow in the last."""
    return count * BLOCK - 12


def borrowed(*sizes, **setup):
    """An engine that runs borrowers b0, b1... of these sizes in blocks. The last is the worst."""
    rig = Rig(standin, Setup(**setup))
    for number, size in enumerate(sizes):
        rig.submit(f"b{number}", BORROWER, blocks(size))
    while rig.scheduler.waiting or any(each.is_prefill_chunk for each in rig.scheduler.running):
        rig.step()
    assert len(rig.running()) == len(sizes)
    return rig


def outcome(step):
    return step.paused, step.started


NOTHING = ([], [])


# Slots


@pytest.mark.parametrize("overlap", [False, True])
def test_a_borrower_pauses_for_an_owner_and_then_carries_on(overlap):
    rig = borrowed(1, 1, slots=2, overlap=overlap)
    rig.submit("owner", OWNER, length=3)
    assert outcome(rig.step()) == (["b1"], ["owner"])
    later = rig.run(220)
    assert [outcome(step) for step in later if outcome(step) != NOTHING] == [([], ["b1"])]
    assert rig.jobs["b1"].said == rig.jobs["b0"].said
    assert len(rig.jobs["b1"].said) == 200


def test_a_free_slot_needs_no_victim():
    rig = borrowed(1, 1, slots=3)
    rig.submit("owner", OWNER)
    assert outcome(rig.step()) == ([], ["owner"])


def test_the_highest_number_goes_first_and_then_the_latest():
    rig = Rig(standin, Setup(slots=3))
    for name, priority in [("early", 20), ("late", 20), ("best", 10)]:
        rig.submit(name, priority)
    rig.step()
    for victim in ("late", "early", "best"):
        rig.submit(f"instead of {victim}", OWNER)
        assert rig.step().paused == [victim]


@pytest.mark.parametrize(
    ("running", "waiting", "pauses"),
    [(10, 9, True), (10, -1, True), (9, 0, False), (1, 0, False), (500, 10, False)],
)
def test_only_owners_reclaim_and_only_from_borrowers(running, waiting, pauses):
    rig = Rig(standin, Setup(slots=1))
    rig.submit("running", running)
    rig.step()
    rig.submit("waiting", waiting)
    assert outcome(rig.step()) == ((["running"], ["waiting"]) if pauses else NOTHING)


def test_several_owners_start_in_one_step_as_far_as_there_are_borrowers():
    rig = borrowed(1, 1, slots=3)
    for number in range(4):
        rig.submit(f"o{number}", OWNER)
    assert outcome(rig.step()) == (["b0", "b1"], ["o0", "o1", "o2"])


def test_a_slot_kept_for_streaming_input_is_not_free():
    rig = borrowed(1, slots=2)
    rig.scheduler.num_waiting_for_streaming_input = 1
    rig.submit("owner", OWNER)
    assert outcome(rig.step()) == (["b0"], ["owner"])


def test_nobody_pauses_for_a_slot_that_is_about_to_be_free():
    rig = borrowed(1, slots=2, overlap=True)
    rig.submit("ending", BORROWER, length=2)
    rig.run(2)
    rig.submit("owner", OWNER)
    assert [outcome(step) for step in rig.run(2)] == [NOTHING, ([], ["owner"])]


# Blocks


@pytest.mark.parametrize(
    ("sizes", "free", "wanted", "victims"),
    [
        ((2, 2, 2), 3, 3, []),
        ((2, 2, 2), 1, 3, ["b2"]),
        ((2, 2, 2), 0, 3, ["b1", "b2"]),
        ((2, 6, 1), 0, 5, ["b1"]),  # the worst would be paused for nothing
        ((2, 4, 1), 0, 5, ["b1", "b2"]),
    ],
)
def test_no_more_blocks_are_taken_than_the_prompt_needs(sizes, free, wanted, victims):
    rig = borrowed(*sizes, slots=8, blocks=sum(sizes) + free)
    rig.submit("owner", OWNER, blocks(wanted))
    assert outcome(rig.step()) == (victims, ["owner"])


def test_nobody_pauses_if_all_borrowers_together_are_not_enough():
    rig = borrowed(2, 2, slots=8, blocks=10)
    rig.submit("first", OWNER, blocks(6))
    rig.step()
    rig.submit("too large", OWNER, blocks(5))
    rig.submit("behind it", OWNER, blocks(1))
    assert [outcome(step) for step in rig.run(3)] == [NOTHING] * 3


def test_an_owner_that_cannot_fit_costs_no_victims_beyond_those_of_the_one_before():
    rig = borrowed(2, 2, 2, slots=8, blocks=6)
    rig.submit("small", OWNER, blocks(2))
    rig.submit("too large", OWNER, blocks(5))
    assert outcome(rig.step()) == (["b2"], ["small"])


def test_a_block_that_borrowers_share_is_freed_only_by_the_last_of_them():
    rig = Rig(standin, Setup(slots=8, blocks=6))
    for number in range(2):
        rig.submit(f"b{number}", BORROWER, [7] * 4 * BLOCK + [number])
    rig.step()
    rig.submit("owner", OWNER, blocks(3))
    assert outcome(rig.step()) == (["b0", "b1"], ["owner"])


def test_a_cached_prefix_needs_no_new_blocks():
    prefix = [7] * 4 * BLOCK
    rig = borrowed(1, 1, slots=8, blocks=7)
    rig.submit("first", OWNER, [*prefix, 1])
    rig.step()
    rig.submit("second", OWNER, [*prefix, 2])
    assert outcome(rig.step()) == (["b1"], ["second"])


def test_a_prefix_that_the_owner_takes_over_from_a_victim_frees_nothing():
    prefix = [7] * 4 * BLOCK
    rig = borrowed(2, slots=8, blocks=7)
    rig.submit("same prefix", BORROWER, [*prefix, 1])
    rig.step()
    rig.submit("owner", OWNER, prefix + [2] * blocks(2))
    assert outcome(rig.step()) == (["b0"], ["owner"])


def test_owners_that_arrive_with_one_prompt_need_it_once():
    rig = borrowed(4, 4, 4, slots=8, blocks=12)
    for number in range(2):
        rig.submit(f"o{number}", OWNER, [7] * blocks(3))
    assert outcome(rig.step()) == (["b2"], ["o0", "o1"])


def test_what_running_requests_take_in_this_step_is_not_free():
    rig = borrowed(1, slots=8, blocks=3)
    rig.submit("about to grow", OWNER, BLOCK)
    rig.step()
    rig.submit("owner", OWNER)
    assert outcome(rig.step()) == (["b0"], ["owner"])


@pytest.mark.parametrize(("wanted", "victims"), [(2, ["b1"]), (9, ["b0", "b1"])])
def test_the_watermark_stays_free_unless_the_owner_runs_alone(wanted, victims):
    rig = borrowed(4, 3, slots=8, blocks=9, watermark=0.2)
    rig.submit("owner", OWNER, blocks(wanted))
    assert outcome(rig.step()) == (victims, ["owner"])


# Owners that wait for something else


def test_nobody_pauses_while_another_prompt_takes_the_token_budget():
    rig = borrowed(1, slots=2, budget=32)
    rig.submit("long", OWNER, 80)
    rig.step()
    rig.submit("owner", OWNER)
    assert [outcome(step) for step in rig.run(2)] == [NOTHING, (["b0"], ["owner"])]


def test_borrowers_run_on_until_the_token_budget_reaches_their_owner():
    rig = borrowed(1, 1, slots=2, budget=32)
    rig.submit("o0", OWNER, 40)
    rig.submit("o1", OWNER, 40)
    assert [outcome(step) for step in rig.run(2)] == [(["b1"], ["o0"]), (["b0"], ["o1"])]


def test_without_chunking_the_whole_prompt_must_fit_the_token_budget():
    rig = borrowed(1, 1, slots=2, budget=32, chunked=False)
    rig.submit("o0", OWNER, 20)
    rig.submit("o1", OWNER, 20)
    assert [outcome(step) for step in rig.run(2)] == [(["b1"], ["o0"]), (["b0"], ["o1"])]


@pytest.mark.parametrize(
    ("grammar", "expected"),
    [(None, NOTHING), (ValueError(), NOTHING), ("compiled", (["b0"], ["owner"]))],
)
def test_an_owner_gets_room_once_its_grammar_has_compiled(grammar, expected):
    rig = borrowed(1, slots=1)
    owner = rig.submit("owner", OWNER)
    owner.status = standin.Status.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    owner.structured_output_request = SimpleNamespace(grammar=grammar)
    assert outcome(rig.step()) == expected


def test_an_owner_whose_adapter_has_no_place_gets_one():
    rig = Rig(standin, Setup(slots=8, loras=2))
    for name, adapter in [("b0", 1), ("b1", 1), ("b2", 2), ("no adapter", 0)]:
        rig.submit(name, BORROWER, lora=adapter)
    rig.step()
    rig.submit("same adapter", OWNER, lora=1)
    assert outcome(rig.step()) == ([], ["same adapter"])
    rig.submit("other adapter", OWNER, lora=3)
    assert outcome(rig.step()) == (["b2"], ["other adapter"])


@pytest.mark.parametrize("priority", [OWNER, BORROWER])
def test_an_adapter_that_equals_keep_busy_is_drained_for_the_one_that_waits(priority):
    rig = Rig(standin, Setup(slots=8, loras=1))
    rig.submit("first", priority, length=10, lora=1)
    rig.step()
    rig.submit("other adapter", priority, length=2, lora=2)
    started = []
    for number in range(20):
        rig.submit(f"later {number}", priority, length=10, lora=1)
        started += rig.step().started
    assert started[:2] == ["other adapter", "later 0"]


def test_a_prompt_that_sits_a_step_out_keeps_its_adapters_place():
    """Up to 0.35, vLLM counts only the adapters that it has scheduled, and asserts on the rest."""
    rig = Rig(standin, Setup(slots=8, loras=1, budget=32))
    rig.submit("reading", BORROWER, 200, lora=1)
    rig.step()
    rig.submit("other adapter", BORROWER, lora=2)
    rig.submit("owner", OWNER, 4)
    assert rig.step().tokens == {"owner": 4}


def test_nobody_pauses_while_the_engine_admits_no_one():
    rig = borrowed(1, slots=1)
    rig.scheduler.pause_state = standin.Pause.PAUSED_NEW
    rig.submit("owner", OWNER)
    assert outcome(rig.step()) == NOTHING


# No thrashing


def test_victims_stay_out_of_the_room_that_a_long_prompt_has_yet_to_fill():
    rig = Rig(standin, Setup(slots=8, blocks=10, chunk=BLOCK))
    rig.submit("b0", BORROWER, blocks(4))
    rig.submit("b1", BORROWER, blocks(4))
    rig.run(4)
    rig.submit("bystander", OWNER, 1)  # vLLM does not split a prompt that runs alone
    rig.step()
    rig.submit("owner", OWNER, blocks(9), length=2)
    first, *rest = rig.run(10)
    assert outcome(first) == (["b0", "b1"], ["owner"])
    assert [outcome(step) for step in rest] == [NOTHING] * 9
    assert [name for step in rig.run(5) for name in step.started] == ["b0", "b1"]


def test_an_owner_that_vllm_passes_over_after_all_costs_one_victim(monkeypatch):
    rig = borrowed(1, 1, slots=2)
    rig.submit("queued", BORROWER)
    owner = rig.submit("owner", OWNER)
    monkeypatch.setattr(rig.scheduler, "_must_pass_over", lambda request, _: request is owner)
    assert [outcome(step) for step in rig.run(3)] == [(["b1"], []), NOTHING, NOTHING]
    rig.scheduler.finish(owner)  # its client gave up
    assert outcome(rig.step()) == ([], ["b1"])


@pytest.mark.parametrize("overlap", [False, True])
def test_a_growing_owner_stops_each_borrower_once(overlap):
    rig = borrowed(3, 3, 3, slots=8, blocks=14, overlap=overlap)
    rig.submit("owner", OWNER, blocks(6), length=8 * BLOCK)
    steps = rig.run(8 * BLOCK)
    assert [name for step in steps for name in step.paused + step.preempted] == ["b2", "b1", "b0"]
    assert [name for step in steps for name in step.started] == ["owner"]


def test_a_step_with_only_borrowers_does_not_look_at_the_cache(monkeypatch, caplog):
    rig = borrowed(1, slots=1)
    rig.submit("queued", BORROWER)
    monkeypatch.delattr(standin.Cache, "get_num_blocks_to_allocate")
    monkeypatch.delattr(standin.Cache, "get_blocks")
    assert rig.step().tokens == {"b0": 1}
    assert errors(caplog) == []


def test_an_owner_that_waits_for_a_slot_of_its_equals_does_not_look_at_the_cache(
    monkeypatch, caplog
):
    rig = Rig(standin, Setup(slots=1))
    rig.submit("running", OWNER, label=label("a", 0.5, 1))
    rig.step()
    rig.submit("queued", OWNER, label=label("b", 0.5, 1))
    monkeypatch.delattr(standin.Cache, "get_computed_blocks")
    assert rig.step().tokens == {"running": 1}
    assert errors(caplog) == []


# Random loads


@pytest.mark.parametrize("name", SETUPS)
def test_under_random_load_every_answer_is_whole_and_every_pause_starts_an_owner(name):
    steps = [step for seed in range(10) for step in replay(Rig(standin, SETUPS[name]), seed)]
    # `replay` has checked both. That proves something only if the load caused pauses.
    assert sum(len(step.paused) for step in steps) > 10


class SecondGuessing(Rig):
    """Tries each step again on a copy, with one victim fewer."""

    doubts = 0

    def step(self):
        # The stand-in's method does not go through the class, which sits on the instance.
        stock = type(self.scheduler).schedule
        busy = any(each.priority < BORROWER for each in self.scheduler.waiting)
        before = copy.deepcopy(self.scheduler) if busy else None
        step = super().step()
        for spared in step.paused:
            other = copy.deepcopy(before)
            for victim in (other.requests[name] for name in step.paused if name != spared):
                other.running.remove(victim)
                other._preempt_request(victim, 0)
            assert not set(step.started) <= set(stock(other).num_scheduled_tokens)
            self.doubts += 1
        return step


@pytest.mark.parametrize("name", ["slots", "blocks", "watermark"])
def test_under_random_load_no_victim_could_have_been_spared(name):
    rigs = [SecondGuessing(standin, SETUPS[name]) for _ in range(2)]
    for seed, rig in enumerate(rigs, 1):
        replay(rig, seed)
    assert sum(rig.doubts for rig in rigs) > 3


# Standing down


def errors(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    ("overlap", "stock"), [(False, standin.Scheduler), (True, standin.AsyncScheduler)]
)
def test_the_class_builds_on_vllms_own_choice_and_logs_one_line(overlap, stock, caplog):
    caplog.set_level(logging.INFO)
    scheduler = Rig(standin, Setup(overlap=overlap)).scheduler
    assert type(scheduler) is stock
    assert scheduler.scheduler_config.scheduler_cls == "fairgate_scheduler.FairgateScheduler"
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("vllm.fairgate", "INFO")
    assert f"Fairgate reclaim is ON, over vLLM's {stock.__name__}:" in record.getMessage()


def holder(scheduler, path):
    *parents, name = path.split(".")
    for parent in parents:
        scheduler = getattr(scheduler, parent)
    return scheduler, name


def assert_stands_down(monkeypatch, caplog, change, reason, **setup):
    build = standin.Scheduler.__init__
    monkeypatch.setattr(
        standin.Scheduler, "__init__", lambda self, *a, **k: build(self, *a, **k) or change(self)
    )
    scheduler = Rig(standin, Setup(**setup)).scheduler
    assert "schedule" not in vars(scheduler)
    assert reason in scheduler.fairgate_report()["off"]
    (message,) = errors(caplog)
    assert message.startswith("Fairgate reclaim is OFF")
    assert reason in message


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("scheduler_config.policy", "fcfs", "--scheduling-policy priority"),
        ("connector", object(), "a KV connector other than vLLM's own offloading (object)"),
        ("prefill_chunk_alignment", 64, "aligned prefill chunks"),
        ("ec_connector", object(), "an encoder cache connector"),
        ("aux_output_connector", object(), "an auxiliary output connector"),
        ("vllm_config.parallel_config.pipeline_parallel_size", 2, "pipeline parallelism"),
        ("vllm_config.model_config.runner_type", "pooling", "generates no text"),
        ("vllm_config.model_config.is_encoder_decoder", True, "an encoder-decoder model"),
        ("kv_cache_manager.single_type_managers", [1.5], "this kind of KV cache (float)"),
        ("_preempt_request", lambda request: None, "_preempt_request takes (request)"),
        ("_preempt_request", lambda timestamp, request: None, "takes (timestamp, request)"),
        ("_preempt_request", lambda request, timestamp, why: None, "(request, timestamp, why)"),
        ("kv_cache_manager.get_num_blocks_to_allocate", lambda request_id: 0, "to_allocate takes"),
        ("waiting.remove_requests", None, "other internals"),
    ],
)
def test_the_class_stands_down_on_what_it_does_not_know(monkeypatch, caplog, path, value, reason):
    assert_stands_down(monkeypatch, caplog, lambda it: setattr(*holder(it, path), value), reason)


@pytest.mark.parametrize(
    "path", ["reset_preempted_req_ids", "connector", "kv_cache_manager.watermark_blocks"]
)
def test_the_class_stands_down_if_an_internal_is_missing(monkeypatch, caplog, path):
    name = path.rpartition(".")[2]
    assert_stands_down(monkeypatch, caplog, lambda it: delattr(*holder(it, path)), name)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("requires_kv_delivery", "a KV connector"),
        ("scheduler_config.max_num_inflight_kv_loads", "--max-num-inflight-kv-loads"),
    ],
)
def test_the_class_stands_down_for_some_kinds_of_offloading(monkeypatch, caplog, path, reason):
    def change(scheduler):
        setattr(*holder(scheduler, path), 1)

    assert_stands_down(monkeypatch, caplog, change, reason, loads=True)


def test_a_diffusion_model_keeps_its_own_scheduler(caplog):
    arguments = standin.arguments(Setup())
    arguments["vllm_config"].diffusion_config = object()
    arguments["vllm_config"].model_config.is_diffusion = True
    assert type(plugin.FairgateScheduler(**arguments)) is standin.DiffusionScheduler
    assert "a diffusion model" in errors(caplog)[0]


def test_an_engine_that_stood_down_keeps_the_owner_waiting():
    rig = borrowed(1, slots=1, policy="fcfs")
    rig.submit("owner", OWNER)
    assert [outcome(step) for step in rig.run(3)] == [NOTHING] * 3


def test_an_error_while_deciding_switches_it_off_and_the_engine_goes_on(monkeypatch, caplog):
    rig = borrowed(1, 1, slots=2)
    rig.submit("owner", OWNER, length=3)
    with monkeypatch.context() as broken:
        broken.setattr(standin.Cache, "get_computed_blocks", lambda self, request: ("new", "shape"))
        assert rig.step().tokens == {"b0": 1, "b1": 1}
    assert not any(step.paused for step in rig.run(210))
    assert [len(job.said) for job in rig.jobs.values()] == [200, 200, 3]
    assert len(errors(caplog)) == 1
    assert "Traceback" in caplog.text


def test_an_error_of_vllms_own_is_not_hidden_and_loses_no_request(monkeypatch):
    rig = borrowed(1, slots=1)
    rig.submit("owner", OWNER)
    monkeypatch.setattr(rig.scheduler, "_admit_waiting", lambda plan: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rig.step()
    assert [each.request_id for each in rig.scheduler.waiting] == ["owner", "b0"]


def test_the_file_needs_only_vllm_and_its_oldest_python():
    nodes = list(ast.walk(ast.parse(SOURCE.read_text(), feature_version=(3, 10))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    needed = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    assert needed == {"vllm", "starlette"}  # vLLM's API server is built on the latter
