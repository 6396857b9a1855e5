"""Replicas of two releases meet in an upgrade, so a message's tag and fields must not change."""

from typing import get_args

import msgspec
import pytest

from fairgate.admission.replicas.messages import Answer, Event, Message, PoolReport, Roster

# The fields of the first release. A struct may have more, if those have defaults.
RELEASED = {
    "View": "policy routes down since",
    "Sync": "view requests usage",
    "Arrive": "ask",
    "Answering": "id",
    "Move": "id tried",
    "Leave": "id used",
    "Queued": "id",
    "Grant": "id engine priority waited",
    "Refusal": "id reason retry_after",
    "Reclaim": "id",
}
TAGGED = {kind.__struct_config__.tag: kind for kind in (*get_args(Event), *get_args(Answer))}


def assert_compatible(kind, released):
    fields, names = msgspec.structs.fields(kind), set(released.split())
    assert {each.encode_name for each in fields if each.required} <= names
    assert names <= {each.encode_name for each in fields}


@pytest.mark.parametrize("tag", RELEASED)
def test_an_event_or_answer_keeps_its_tag_and_fields(tag):
    assert_compatible(TAGGED[tag], RELEASED[tag])


def test_the_untagged_messages_keep_their_fields():
    assert_compatible(Message, "sender topic body")
    assert_compatible(Roster, "members leases")
    assert_compatible(PoolReport, "state usage")
