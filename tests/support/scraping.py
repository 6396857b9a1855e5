"""The metrics of a gateway and of its children."""

import psutil

from tests.support.processes import client


def scrape_all(gateway):
    urls = [
        f"http://127.0.0.1:{each.laddr.port}"
        for child in psutil.Process(gateway.process.pid).children()
        for each in child.net_connections()
        if each.status == psutil.CONN_LISTEN
    ]
    return [client(url).get("/metrics").text for url in (gateway.url, *urls)]
