"""Expiry and rotation, as a key's holder meets them."""

from datetime import UTC, datetime, timedelta

from tests.e2e.admin.api.office import open_office, refusal, unique, vault_blocks
from tests.support.waiting import until


def rotate(office, key, grace=None):
    return office.ok(f"POST /keys/{key['id']}/rotate", grace and {"grace_period": grace})


def test_a_rotated_key_keeps_its_id_and_its_old_secrets_only_for_the_grace(office):
    first = office.key()
    assert office.status(first) == [200]
    second = rotate(office, first, "1h")
    third = rotate(office, first, "720h")
    assert office.status(first, second, third) == [200] * 3
    fourth = rotate(office, first)
    assert office.status(first, second, third, fourth) == [401, 401, 401, 200]
    assert office.gateway.spent_by(first, requests=5)
    fifth = rotate(office, first, "1h")
    assert office.ok(f"DELETE /keys/{first['id']}")["prefix"] == fifth["key"][:7]
    assert office.status(fourth, fifth) == [401, 401]


def test_cached_secrets_end_at_their_deadline(office):
    expiry = datetime.now(UTC) + timedelta(seconds=2)
    expiring = office.key(expires_at=expiry.isoformat())
    replaced = office.key()
    deadline = datetime.fromisoformat(rotate(office, replaced, "1s")["previous_expires_at"])
    rotate(office, replaced, "1h")  # does not prolong it
    office.status(expiring, replaced)  # into the cache
    until(lambda: datetime.now(UTC) > max(expiry, deadline) + timedelta(milliseconds=10))
    assert office.status(expiring, replaced) == [401, 401]
    assert refusal(office.call(f"POST /keys/{expiring['id']}/rotate")) == (409, "key_expired")


def test_a_schedule_needs_the_configuration_for_it(office):
    line = f"PUT /keys/{office.key()['id']}/rotation"
    body = {"every": "24h", "grace_period": "1h", "target": "vault:secret/optics/app#key"}
    assert refusal(office.call(line, body)) == (409, "rotation_not_configured")
    assert office.ok(line, {"every": "0s"})["rotation"] is None


def test_a_scheduled_key_is_delivered_to_vault(lab, vault):
    prefix = unique("delivered")
    office = open_office(lab, vault_blocks(lab, vault, prefix, check_interval="100ms"))
    vault.write(f"{prefix}/optics/app", {"url": "kept"})
    member = office.user("member", team="optics")
    key = office.key(by=member)
    target = f"vault:secret/{prefix}/optics/app#key"
    schedule = {"every": "720h", "grace_period": "90m", "target": target}
    office.ok(f"PUT /keys/{key['id']}/rotation", schedule, member)

    def rotation():
        return office.ok("GET /keys")["keys"][0]["rotation"]

    until(lambda: rotation()["delivered_at"], "the delivery")
    assert schedule.items() < rotation().items()
    delivered = vault.read(f"{prefix}/optics/app")
    assert delivered["url"] == "kept"
    assert office.status(key, delivered) == [200, 200]
    assert delivered["key"] not in office.gateway.output()

    rotate(office, key)
    assert office.status(key, delivered) == [401, 401]
    until(lambda: rotation()["delivered_at"], "the next delivery")
    assert office.status(vault.read(f"{prefix}/optics/app")) == [200]

    other = office.user("member", team="optics")
    overwrite = office.call(f"PUT /keys/{office.key(by=other)['id']}/rotation", schedule, other)
    assert refusal(overwrite) == (409, "target")
