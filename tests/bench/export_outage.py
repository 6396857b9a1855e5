"""MinIO down for a minute and the exporter killed: every log arrives, and inference goes on."""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from tests.e2e.conftest import Lab
from tests.support.exporting import Tap, children, lines_of, logging_block
from tests.support.load import closed_loop
from tests.support.minio import Minio, find_minio
from tests.support.processes import model_block
from tests.support.waiting import until

CLIENTS = 4
CALM_SECONDS = 15
LEAST_RATIO = 0.8


class Bucket:
    """Where every team's requests are logged, in locked batches of 20."""

    def __init__(self, lab, minio, settings=""):
        self._minio, self._name, self._tap = minio, minio.new_bucket(), lab.own(Tap(minio))
        export = minio.export_block("s3", self._name, lab.folder, settings=settings)
        self.settings = export.replace(minio.endpoint, self._tap.endpoint) + logging_block(
            teams=["a1", "a2", "b1"], destination="s3", batch_records=20, content=True, lock=True
        )

    def come_back_with_kills(self, gateway):
        """The exporter dies in an upload's body, and again before an upload's answer."""
        tap = self._tap
        for tap.hold in ("body", "answer"):
            self._minio.start()
            assert tap.holding.wait(60), "no upload began"
            starts = gateway.output().count("runs as process")
            children(gateway)[0].kill()
            tap.holding.clear()
        until(lambda: gateway.output().count("runs as process") > starts, "the exporter")
        until(lambda: gateway.metric("export_lag_seconds") < 3, "the catching up", 120)

    def logged(self):
        """The id of each line's request."""
        keys = [version["Key"] for version in self._minio.versions(self._name)]
        objects = (self._minio.read(self._name, key) for key in keys)
        return [line["request_id"] for line in lines_of(objects)]


def rate(statuses, seconds, halfway=lambda: None):
    before, start = len(statuses), time.monotonic()
    time.sleep(seconds / 2)
    halfway()
    time.sleep(seconds / 2)
    return (len(statuses) - before) / (time.monotonic() - start)


def run(lab, minio, seconds):
    bucket = Bucket(lab, minio)
    gateway = lab.gateway(model_block("m", lab.engine().url) + bucket.settings)
    with closed_loop(gateway, {"a1": CLIENTS}) as statuses:
        calm = rate(statuses, CALM_SECONDS)
        minio.stop()
        troubled = rate(statuses, seconds, lambda: children(gateway)[0].kill())
        waiting = gateway.metric("export_waiting")
        back = time.monotonic()
        bucket.come_back_with_kills(gateway)
        caught_up = time.monotonic() - back
    gateway.stop()

    logged, failed = bucket.logged(), sum(status != 200 for status in statuses)
    print(f"requests: {len(statuses)}, of which {failed} failed")
    print(f"logged: {len(set(logged))}, and {len(logged) - len(set(logged))} twice")
    print(f"objects: {waiting:g} waited, and arrived within {caught_up:.1f} s")
    print(f"requests a second: {calm:.1f} before, {troubled:.1f} during ({troubled / calm:.2f})")
    whole = len(logged) == len(set(logged)) == len(statuses)
    return whole and not failed and troubled / calm >= LEAST_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long MinIO is down")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        minio = stack.enter_context(Minio(find_minio()))
        met = run(Lab(Path(folder), stack), minio, seconds)
    print("met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
