"""Requests on bare sockets, for clients that leave, stall or never read."""

import json
import socket
from urllib.parse import urlsplit

from tests.support.process import user


def open_request(gateway, text="Hi", key="none", **body):
    address = urlsplit(gateway.url)
    content = json.dumps({"model": "chat", "messages": user(text), **body}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: gateway\r\nauthorization: Bearer {key}\r\n"
    connection = socket.create_connection((address.hostname, address.port), 30)
    connection.sendall(f"{head}content-length: {len(content)}\r\nconnection: close\r\n\r\n".encode() + content)
    return connection


def read_all(connection):
    with connection, connection.makefile("rb") as reader:
        return reader.read().decode()


def status_of(connection):
    return int(read_all(connection).split()[1])
