"""MinIO down for a minute and the exporter killed: every log arrives, and inference goes on."""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from tests.support.exporting import Tap, children, lines_of, logging_block
from tests.support.load import closed_loop
from tests.support.minio import Minio, find_minio
from tests.support.processes import Gateway, SimulatedEngine, model_block, write_config
from tests.support.waiting import until

CLIENTS = 4
CALM_SECONDS = 15
LEAST_RATIO = 0.8


def rate(statuses, seconds, halfway=lambda: None):
    before, start = len(statuses), time.monotonic()
    time.sleep(seconds / 2)
    halfway()
    time.sleep(seconds / 2)
    return (len(statuses) - before) / (time.monotonic() - start)


def run(folder, stack, seconds):
    def own(thing):
        stack.callback(thing.stop)
        return thing

    minio = stack.enter_context(Minio(find_minio()))
    bucket, tap = minio.new_bucket(), own(Tap(minio))
    settings = model_block("m", own(SimulatedEngine(folder / "engine.log")).url)
    settings += minio.export_block("s3", bucket, folder).replace(minio.endpoint, tap.endpoint)
    settings += logging_block(destination="s3", batch_records=20, content=True, lock=True)
    gateway = own(Gateway(write_config(folder, settings)))

    def kill():
        children(gateway)[0].kill()

    with closed_loop(gateway, {"a1": CLIENTS}) as statuses:
        calm = rate(statuses, CALM_SECONDS)
        minio.stop()
        troubled = rate(statuses, seconds, kill)
        waiting = gateway.metric("export_waiting")
        back = time.monotonic()
        for tap.hold in ("body", "answer"):
            minio.start()
            assert tap.holding.wait(60), "no upload began"
            kill()
            tap.holding.clear()
        gateway.wait_for(r"(?s)(runs as process.*){4}")
        until(lambda: gateway.metric("export_lag_seconds") < 3, "the catching up", 120)
        caught_up = time.monotonic() - back
    gateway.stop()

    keys = [version["Key"] for version in minio.versions(bucket)]
    logged = [line["request_id"] for line in lines_of(minio.read(bucket, key) for key in keys)]
    failed = sum(status != 200 for status in statuses)
    print(f"requests: {len(statuses)}, of which {failed} failed")
    print(f"logged: {len(set(logged))}, and {len(logged) - len(set(logged))} twice")
    print(f"objects: {len(keys)}; {waiting:g} waited, and arrived within {caught_up:.1f} s")
    print(f"requests a second: {calm:.1f} before, {troubled:.1f} during ({troubled / calm:.2f})")
    whole = len(logged) == len(set(logged)) == len(statuses)
    return whole and not failed and troubled / calm >= LEAST_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long MinIO is down")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        met = run(Path(folder), stack, seconds)
    print("met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
