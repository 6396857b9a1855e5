"""What a provider's usual requests cost with 10,000 users in one group, against 100."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from tests.e2e.admin.api.office import ORGS
from tests.e2e.conftest import Lab
from tests.e2e.tenancy.identity.campus import USER, Directory, scim_block

SMALL = 100
SAMPLES = 25
MAX_RATIO = 3.0


def grow(scim, start, stop):
    for first in range(start, stop, 100):
        operations = [
            {
                "method": "POST",
                "path": "/Users",
                "bulkId": str(number),
                "data": {"schemas": [USER], "userName": f"user-{number}@example.org"},
            }
            for number in range(first, min(first + 100, stop))
        ]
        body = {"schemas": ["urn:ietf:params:scim:api:messages:2.0:BulkRequest"]}
        done = scim.http.post("/Bulk", json=body | {"Operations": operations}).json()["Operations"]
        scim.members("Add", "Lab Optics", *(each["location"].rpartition("/")[2] for each in done))


def measure(scim, stem):
    """Median milliseconds."""
    ids, group = {}, f"/Groups/{scim.group('Lab Optics')}"

    def member(op, number):
        scim.patch(group, {"op": op, "path": "members", "value": [{"value": ids[number]}]})

    steps = {
        "create a user": lambda n: ids.update({n: scim.user(f"{stem}-{n}")}),
        "find by userName": lambda n: scim.find("/Users", f'userName eq "{stem}-{n}"'),
        "add a member": lambda n: member("Add", n),
        "remove a member": lambda n: member("Remove", n),
        "deactivate": lambda n: scim.activate(ids[n], "False"),
    }
    return {name: median(timed(step, n) for n in range(SAMPLES)) for name, step in steps.items()}


def timed(step, *args):
    began = perf_counter()
    step(*args)
    return (perf_counter() - began) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=10_000)
    users = parser.parse_args().users
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        lab = Lab(Path(folder), stack)
        scim = Directory(lab.gateway(scim_block(lab), orgs=ORGS))
        grow(scim, 0, SMALL)
        small = measure(scim, "early")
        print(f"provisioning {users} users: {timed(grow, scim, SMALL, users) / 1000:.0f} s")
        large = measure(scim, "late")
        for name, before in small.items():
            print(f"{name}: {before:.1f} ms with {SMALL} users, {large[name]:.1f} ms with {users}")
        for name, path in {
            "the last page of 100": f"/Users?startIndex={users - 100}&count=100",
            "the whole group": f"/Groups/{scim.group('Lab Optics')}",
            "a filter without an index": '/Users?filter=userName co "9999"',
        }.items():
            took = timed(lambda path=path: scim.http.get(path).raise_for_status())
            print(f"{name}: {took:.0f} ms")
    return any(large[name] > MAX_RATIO * small[name] for name in small)


if __name__ == "__main__":
    sys.exit(main())
