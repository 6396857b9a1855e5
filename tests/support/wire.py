"""Request bodies, and raw views of what a client receives."""

import json
import socket
from http.client import HTTPResponse

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
RESPONSES = "/v1/responses"
STREAMING = [CHAT, COMPLETIONS, MESSAGES, RESPONSES]
CHARGED = [*STREAMING, EMBEDDINGS]
ROUTES = [*CHARGED, COUNT_TOKENS]
# The recorded stream of each route.
RECORDED = {
    CHAT: "chat-stream-continuous-usage",
    COMPLETIONS: "completions-stream",
    MESSAGES: "messages-stream",
    RESPONSES: "responses-stream",
}


def body_for(path, text="Hello", model="m", **fields):
    messages = [{"role": "user", "content": text}]
    prompt = {
        CHAT: {"messages": messages},
        COMPLETIONS: {"prompt": text, "max_tokens": 100_000},
        EMBEDDINGS: {"input": text},
        MESSAGES: {"messages": messages, "max_tokens": 100_000},
        COUNT_TOKENS: {"messages": messages},
        RESPONSES: {"input": text},
    }
    return {"model": model, **prompt[path], **fields}


def data_of(text):
    """The JSON of each event of a stream."""
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def request_bytes(path, key, body, extra=""):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n{extra}"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


def connect(gateway, data=b"", receive_buffer=None):
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", gateway.port))
    connection.sendall(data)
    return connection


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def without_ids(answer):
    """An answer without what differs each time that it is given."""
    if isinstance(answer, list):
        return list(map(without_ids, answer))
    if not isinstance(answer, dict):
        return answer
    varying = ("id", "created", "created_at")
    return {name: name in varying or without_ids(value) for name, value in answer.items()}
