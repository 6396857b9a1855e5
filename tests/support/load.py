"""Clients that keep a gateway busy."""

import contextlib
import json
import random
import threading
from http.client import HTTPConnection

from tests.support.wire import CHAT, body_for


@contextlib.contextmanager
def closed_loop(gateway, clients_by_team, tokens=(20, 60)):
    """Each client sends its next request as soon as it has an answer. Yields the statuses."""
    stop, statuses = threading.Event(), []

    def client(key, seed):
        lengths = random.Random(seed)
        with contextlib.closing(HTTPConnection("127.0.0.1", gateway.port, timeout=60)) as http:
            while not stop.is_set():
                body = json.dumps(body_for(CHAT, f"[tokens={lengths.randint(*tokens)}]"))
                http.request("POST", CHAT, body.encode(), {"x-api-key": key})
                response = http.getresponse()
                response.read()
                statuses.append(response.status)

    keys = [gateway.key(team) for team, count in clients_by_team.items() for _ in range(count)]
    threads = [threading.Thread(target=client, args=(key, n)) for n, key in enumerate(keys)]
    for thread in threads:
        thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        for thread in threads:
            thread.join()
