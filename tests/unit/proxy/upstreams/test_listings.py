import socket

from fairgate.infra.config import schema
from fairgate.proxy.upstreams.discovery import look_up


def test_a_name_that_the_resolver_fails_on_holds_up_no_other_file(tmp_path, monkeypatch):
    answers = {"gpu01": "127.0.0.1"}

    def resolve(host, *_, **__):
        if host not in answers:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (answers[host], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    for host in ("gpu01", "gone"):
        (tmp_path / host).write_text(f"http://{host}:8000\n")
    settings = schema.Discover(folder=tmp_path, networks=("127.0.0.0/8",))
    found, (problem,) = look_up(settings)
    assert [(each.name, each.address) for each in found] == [("gpu01", "127.0.0.1")]
    assert problem.startswith(f"{tmp_path / 'gone'}: ")
    answers.clear()
    assert look_up(settings)[0] == found
