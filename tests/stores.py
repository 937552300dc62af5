"""Servers for S3 and Google Cloud Storage on loopback, each behind a link that can be slowed down or cut."""

import json
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from commands import free_port, is_listening, wait_for
from longrein_base.storage import Location

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}


class Link:
    """Relays connections to a port. Each request is shown to `watch` with its sender, and waits `delay` seconds."""

    def __init__(self, host, port):
        self._listener, self._open = socket.create_server((host, 0), backlog=128), set()
        self.address, self.is_up, self.delay = f"{host}:{self._listener.getsockname()[1]}", True, 0
        self.requests, self.watch = 0, lambda address, first_line: None
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    @contextmanager
    def cut(self):
        self.is_up = False
        for end in self._open.copy():
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        try:
            yield
        finally:
            self.is_up = True

    def _accept(self, port):
        while True:
            client = self._listener.accept()[0]
            if not self.is_up:
                client.close()
                continue
            server = socket.create_connection(("127.0.0.1", port))
            self._open |= {client, server}
            for ends in ((client, server), (server, client)):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError), source:
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**18):
                if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    self.requests += 1
                    self.watch(source.getpeername()[0], data.partition(b"\r")[0].decode())
                    time.sleep(self.delay)
                target.sendall(data)
        self._open.discard(source)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Server:
    def __init__(self, scheme, host, port):
        self.scheme, self.port, self.link = scheme, port, Link(host, port)
        self.variables = KEYS | {"AWS_ENDPOINT_URL": f"http://{self.link.address}"} if scheme == "s3" else {}

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex}"
        if self.scheme == "s3":
            self.request("PUT", f"/{name}")
            return Location(name, "s3")
        self.request("POST", "/storage/v1/b?project=test", json.dumps({"name": name}), "application/json")
        return Location(name, "gs", f"endpoint_override={self.link.address}&scheme=http")

    def request(self, method, path, body=None, kind="text/plain"):
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request(method, path, body, {"Content-Type": kind})
        assert connection.getresponse().status == 200


@contextmanager
def running(scheme, host="127.0.0.1"):
    """`host` is where its link listens."""
    port = free_port()
    moto, gcs = ["-m", "moto.server", "-H", "127.0.0.1", "-p"], [str(Path(__file__).with_name("gcs_server.py"))]
    command = [sys.executable, *(moto if scheme == "s3" else gcs), str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: is_listening(port))
            yield Server(scheme, host, port)
        finally:
            process.kill()
