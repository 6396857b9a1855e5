"""Key changes, catching up, pruning and replicas, in real gateways with a folder as the anchor."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fairgate.infra.config.schema import SecretRef, Store
from fairgate.infra.config.signing_keys import read_signing_key
from fairgate.infra.store import open_database
from fairgate.records.audit.appending import append, draft
from fairgate.records.audit.events import own_event
from fairgate.records.audit.upkeep import sign_head
from tests.e2e.records.audit import outsider
from tests.e2e.records.audit.officer import (
    audit_block,
    entries,
    fairgate,
    fault,
    folder_export,
    keygen,
    reload,
    settle,
    verify,
)
from tests.support.exporting import Exporter, damage_spooled, obstruct, sidecar_block
from tests.support.processes import model_block
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import until


@pytest.fixture
def site(lab):
    archive, key = lab.folder / "archive", lab.folder / "first.key"
    archive.mkdir()
    model = model_block("m", lab.scripted().url)

    def start(settings='anchor = "archive"', more=""):
        return lab.gateway(model + audit_block(key, settings) + folder_export(archive) + more)

    def objects():
        files = archive.glob("audit/*/0*")
        return {str(path.relative_to(archive)): path.read_bytes() for path in files}

    return SimpleNamespace(
        archive=archive, key=key, public=keygen(key), start=start, objects=objects
    )


def both(site, gateway, *keys):
    options = [part for key in keys for part in ("--public-key", key)]
    return [verify("-c", gateway.config, *options), verify("--export", site.archive, *options)]


def verdicts(reports):
    return {report["verdict"] for report in reports}


def test_the_signing_key_changes_by_reload_by_restart_and_after_a_loss(lab, site):
    second, third, fourth = (keygen(lab.folder / f"{n}.key") for n in ("second", "third", "fourth"))
    gateway = site.start()
    reload(gateway, "first.key", "second.key")
    until(lambda: entries(gateway, action="audit.key_changed"))
    gateway.stop()
    handover = f'third.key"\nprevious_signing_key_file = "{lab.folder}/second.key'
    gateway.config.write_text(gateway.config.read_text().replace("second.key", handover))
    gateway.start()
    last = settle(gateway)
    assert fairgate("audit", "pubkey", "-c", gateway.config).stdout.strip() == third
    for key in (site.public, second, third):
        assert verdicts(both(site, gateway, key)) == {"intact"}
    assert third in both(site, gateway, site.public)[1]["notes"][1]
    assert outsider.verify(site.objects(), site.public) == last

    reload(gateway, "third.key", "first.key")
    gateway.wait_for("alert audit_not_signed")
    gateway.stop()
    gateway.config.write_text(gateway.config.read_text().replace("first.key", "fourth.key"))
    gateway.start()
    settle(gateway)
    assert {fault(each) for each in both(site, gateway, site.public)} == {("unknown_key", last + 1)}
    assert verdicts(both(site, gateway, site.public, fourth)) == {"intact"}
    changes = entries(gateway, action="audit.key_changed")
    assert [entry["detail"]["handed_over"] for entry in changes] == [True, True, False]


def test_a_late_anchor_alerts_once_and_catches_up_at_the_next_start(site):
    (site.archive / "audit").write_text("a file where the folder should be")
    gateway = site.start('anchor = "archive"\nanchor_max_lag = "200ms"')
    gateway.new_key()
    until(lambda: gateway.metric("audit_anchor_lag_seconds") > 1, "the lag")
    assert gateway.metric("alerts_raised_total", kind="audit_anchor_lag") == 1
    assert gateway.admin.post("/admin/audit/verify").json()["error"]["code"] == "not_verified"
    gateway.kill()
    (site.archive / "audit").unlink()
    gateway.start()
    last = settle(gateway)
    assert outsider.verify(site.objects(), site.public) == last
    until(lambda: gateway.metric("audit_anchor_lag_seconds") == 0, "the end of the lag")
    assert gateway.metric("audit_anchor_age_seconds") > 0


def test_what_is_damaged_in_the_spool_is_sent_again_and_leaves_no_gap(site):
    obstacles = [obstruct(site.archive / "audit" / name) for name in ("entries", "checkpoints")]
    gateway = site.start('anchor = "archive"\nanchor_max_lag = "5m"')
    gateway.new_key()  # so that a later checkpoint could overtake the first
    until(lambda: not gateway.admin.post("/admin/audit/verify").json()["unsigned"], "signing")
    for obstacle in obstacles:
        damage_spooled(gateway, f"audit/{obstacle.name}/")
        obstacle.unlink()
    last = settle(gateway)
    assert [report["problems"] for report in both(site, gateway, site.public)] == [[], []]
    assert outsider.verify(site.objects(), site.public) == last
    until(lambda: gateway.metric("export_failed_total") == 2, "the count")
    gateway.wait_for("alert export_failed: .*damaged. Nothing is lost")


def test_the_order_holds_when_an_exporter_is_lost_with_its_disk(lab, site):
    obstacle = obstruct(site.archive / "audit" / "entries")
    pair = [lab.own(Exporter(lab.path("exporter"), folder_export(site.archive))) for _ in range(2)]
    remote = sidecar_block(pair[0].token_file, *(each.url for each in pair))
    gateway = site.start('anchor = "archive"\nanchor_max_lag = "5m"', remote)
    gateway.new_key()
    holders = until(lambda: [each for each in pair if any(each.folder.rglob("*.object"))])
    holders[0].kill()
    obstacle.unlink()
    last = settle(gateway)
    assert outsider.verify(site.objects(), site.public) == last
    arrived = sorted(site.archive.glob("audit/*/0*"), key=lambda path: path.stat().st_mtime_ns)
    assert (arrived[0].parent.name, arrived[-1].name) == ("entries", f"{last:020}.json")


def test_a_gateway_on_an_emptied_database_alerts_and_leaves_the_anchor_alone(site):
    gateway = site.start()
    gateway.new_key()
    gateway.stop()
    before = site.objects()
    shutil.rmtree(gateway.config.parent / ".fairgate")
    gateway.start()
    gateway.wait_for("alert audit_anchor_mismatch")
    for _ in range(6):
        gateway.new_key()
    report = gateway.admin.post("/admin/audit/verify").json()
    assert (report["ok"], report["problems"][0]["reason"]) == (False, "anchor_mismatch")
    gateway.stop()
    assert site.objects() == before


def test_an_old_log_is_anchored_then_pruned_and_still_passes(lab, site):
    async def write_old_log():
        db = await open_database(Store(), lab.folder / "state")
        old = [draft(own_event("old")) for _ in range(3)]
        for one in old:
            one.entry.time_ms -= 2 * 86_400_000
        async with db.transaction() as session:
            await append(session, old)
            await sign_head(session, read_signing_key(SecretRef("file", str(site.key))))
        await db.close()

    asyncio.run(write_old_log())
    settings = 'anchor = "archive"\nretention = { system = "24h" }\nprune_interval = "100ms"'
    gateway = site.start(settings, f'state_dir = "{lab.folder}/state"')
    until(lambda: entries(gateway)[0]["seq"] == 4, "pruning")
    assert entries(gateway, action="audit.pruned")[0]["detail"]["through"] == 3
    settle(gateway)
    database, export = both(site, gateway, site.public)
    assert (verdicts([database, export]), database["first"], export["first"]) == ({"intact"}, 4, 1)
    kept = f"file:{min(site.archive.glob('audit/checkpoints/0*'))}"
    assert verify("-c", gateway.config, "--public-key", site.public, "--anchor", kept)["ok"]


def test_two_replicas_write_one_chain_and_one_export(lab, site, postgres, valkey):  # noqa: F811
    store = lab.store(postgres) + valkey.block()
    gateways = [site.start('anchor = "archive"\nanchor_max_lag = "5m"', store) for _ in range(2)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: gateways[number % 2].new_key(), range(60)))
    assert len(entries(gateways[0], action="key.created")) == 60
    last = settle(gateways[1])
    assert verdicts(both(site, gateways[0], site.public)) == {"intact"}
    assert outsider.verify(site.objects(), site.public) == last
    assert [gateway.metric("alerts_raised_total") for gateway in gateways] == [0, 0]
    assert "ERROR" not in gateways[1].output()


def test_a_new_signing_key_is_private_and_never_overwritten(site):
    assert site.key.stat().st_mode & 0o777 == 0o600
    assert fairgate("audit", "keygen", "-o", site.key).exit_code == 1
    assert fairgate("audit", "pubkey", site.key).stdout.strip() == site.public
    result = fairgate("audit", "verify", "--export", site.archive, "--public-key", site.key)
    assert (result.exit_code, "holds no Ed25519 public key" in result.stderr) == (2, True)
