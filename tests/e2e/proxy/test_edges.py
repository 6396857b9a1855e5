"""Odd but legal clients and upstreams."""

import json
import ssl
import time

import pytest
import trustme

from tests.support.processes import model_block
from tests.support.scripted import LAST_CHUNK, chunk, http_answer, send
from tests.support.wire import CHAT, EMBEDDINGS, body_for, connect, read_response, request_bytes


def test_a_body_in_tiny_chunks_arrives_whole(gateway, upstream):
    text = " ".join(map(str, range(5000)))
    body = json.dumps(body_for(CHAT, text, model="scripted")).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {gateway.key()}\r\n"
    pieces = [chunk(body[at : at + 2]) for at in range(0, len(body), 2)]
    request = head.encode() + b"transfer-encoding: chunked\r\n\r\n" + b"".join(pieces) + LAST_CHUNK
    with connect(gateway, request) as connection:
        assert read_response(connection)[0] == 200
    assert upstream.seen[0].json()["messages"][0]["content"] == text


@pytest.mark.parametrize("status", [402, 407, 410, 421])
def test_trouble_with_the_gateways_own_account_is_not_quoted(gateway, upstream, status):
    upstream.always(send(http_answer(status, b'{"error":{"message":"acme-123 has no credit"}}')))
    response = gateway.post(CHAT, body_for(CHAT, model="plain"))
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_error")
    assert "acme" not in response.text


@pytest.mark.parametrize("amount", ["0e-5000000", "0e5000000"])
def test_a_budget_of_endless_digits_is_refused(gateway, amount):
    budget = {"kind": "team", "name": "b1", "max_cost": amount}
    response = gateway.admin.put("/admin/budgets", json=budget)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "max_cost")


def test_a_slow_reader_gets_all_of_an_answer_that_ends_its_connection(lab):
    upstream, authority, pem = lab.scripted(), trustme.CA(), lab.path("server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    model, tls = model_block("m", upstream.url), f'tls {{\ncert_file="{pem}"\nkey_file="{pem}"\n}}'
    plain, secure = lab.gateway(model), lab.gateway(model + tls, http={"verify": trust})
    answer = {"data": ["x" * 12_000_000], "usage": {"prompt_tokens": 1}}
    upstream.always(send(http_answer(200, json.dumps(answer).encode())))
    with (
        connect(plain, receive_buffer=65536) as first,
        trust.wrap_socket(
            connect(secure, receive_buffer=65536), server_hostname="127.0.0.1"
        ) as second,
    ):
        for gateway, connection in ((plain, first), (secure, second)):
            key, closing = gateway.new_key(), "connection: close\r\n"
            connection.sendall(request_bytes(EMBEDDINGS, key["key"], body_for(EMBEDDINGS), closing))
            gateway.spent_by(key)
        time.sleep(5.5)  # Sanic's own patience is 5 s
        for connection in (first, second):
            assert json.loads(read_response(connection)[1])["data"] == answer["data"]


def test_long_conversations_on_one_connection_each_arrive_whole(gateway, upstream):
    key, sent = gateway.key(), []
    with connect(gateway) as connection:
        for turns in (2, 40, 400):
            messages = [{"role": "user", "content": f'{n} → "é"\n' * 60} for n in range(turns)]
            body = json.dumps({"model": "scripted", "messages": messages}, ensure_ascii=False)
            connection.sendall(request_bytes(f"{CHAT}?beta=true", key, body.encode()))
            assert read_response(connection)[0] == 200
            sent.append(messages)
        connection.sendall(request_bytes(f"{CHAT}?beta=true", key[:-1] + "!", body.encode()))
        assert read_response(connection)[0] == 401
    assert [each.json()["messages"] for each in upstream.seen] == sent
