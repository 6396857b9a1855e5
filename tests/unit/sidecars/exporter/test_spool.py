"""The spool on disk."""

import pytest

from fairgate.wire.contracts.exporter import Put
from fairgate_sidecars.exporter import spool as spool_module
from fairgate_sidecars.exporter.spool import KEPT_FAILURES, Spool, claim_slot


def add(spool, *keys):
    for key in keys:
        spool.add(Put("e", key, f"{key}\nbody".encode(), False), 100, 10**6)


def empty_out(spool):
    keys = []
    while item := spool.first(unlocked_only=False):
        assert spool.read(item) == f"{item.label.key}\nbody".encode()
        keys.append(item.label.key)
        spool.remove(item)
    assert (spool.size, spool.oldest_ns) == (0, None)
    return keys


def test_the_order_outlasts_a_restart_and_a_clock_set_back(tmp_path, monkeypatch):
    with claim_slot(tmp_path, 0) as slot:
        add(Spool(slot, "e"), "c", "b")
        (slot / "e" / ".draft-1").write_bytes(b"cut short")
    monkeypatch.setattr(spool_module, "time_ns", lambda: 5)
    with claim_slot(tmp_path, 0) as slot:
        add(Spool(slot, "e"), "a")
        assert empty_out(Spool(slot, "e")) == ["c", "b", "a"]
        assert [path.name for path in (slot / "e").iterdir()] == ["failed"]


def test_a_spool_is_taken_over_only_once_its_process_has_gone(tmp_path):
    with claim_slot(tmp_path, 0) as slot:
        survivor = Spool(slot, "e")
        with claim_slot(tmp_path, 0) as second:
            assert second != slot
            add(Spool(second, "e"), "1", "2", "3")
            add(survivor, "2", "4")
            survivor.adopt()
            assert len(survivor) == 2
        survivor.adopt()
        assert empty_out(survivor) == ["1", "2", "3", "4"]
    assert list(tmp_path.rglob("*.object")) == []


def test_damage_is_noticed_and_only_so_much_is_kept_aside(tmp_path):
    with claim_slot(tmp_path, 0) as slot:
        spool = Spool(slot, "e")
        add(spool, "a")
        item = spool.first(unlocked_only=False)
        item.path.write_bytes(item.path.read_bytes()[:-1])
        assert spool.read(item) is None
        spool.give_up(item, "damaged")
        assert Spool(slot, "e").last_failure == spool.last_failure
        add(spool, "b")
        for number in range(KEPT_FAILURES + 1):
            (slot / "e" / f"{number}-x.object").write_bytes(b"\xff" * number)
        spool = Spool(slot, "e")
        assert spool.failed == KEPT_FAILURES + 1
        assert len(list(slot.glob("e/failed/*.object"))) == KEPT_FAILURES
        assert empty_out(spool) == ["b"]


@pytest.mark.parametrize(("old", "new"), [(b'"a"', b'"c"'), (b"false", b"true")])
def test_a_damaged_label_sends_nothing_to_another_key_or_under_another_lock(tmp_path, old, new):
    with claim_slot(tmp_path, 0) as slot:
        add(Spool(slot, "e"), "a", "b")
        path = min(slot.glob("e/*.object"))
        path.write_bytes(path.read_bytes().replace(old, new))
        spool = Spool(slot, "e")
        assert (spool.failed, empty_out(spool)) == (1, ["b"])
