"""Outbound HTTP/1.1 on httptools.

An `Origin` pools connections to one server. An `Exchange` is one request on it, whose answer is
pushed to a `Receiver` straight from the socket's callback. `Transport` offers the same to httpx.
No redirect is followed and no proxy variable is read; a `ProxiedOrigin` is given its proxy.
"""
