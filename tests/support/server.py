"""A loopback HTTP server that logs requests and injects faults: over a folder, or as a proxy."""

import hashlib
import http.client
import re
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass
class Reply:
    """A fault is a function that changes this before it is sent."""

    status: int
    headers: dict
    body: bytes
    asked: dict = field(default_factory=dict)
    stop_at: int | None = None  # bytes sent before the connection is cut
    then: str = "close"  # or "reset", "stall", "drip" or "drip headers"
    silent: bool = False
    rate: float | None = None


@dataclass
class Logged:
    method: str
    path: str
    headers: dict
    time: float


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except OSError:  # the client hung up
            return

    def do_GET(self):
        server, asked = self.server, {k.lower(): v for k, v in self.headers.items()}
        path = unquote(self.path)
        sent = self._receive(int(asked.get("content-length", 0)))
        with server.lock:
            server.log.append(Logged(self.command, path, asked, time.monotonic()))
            fault = server.next_fault(self.command, path)
        reply = server.answer(self.command, self.path, asked, sent)
        reply.asked = asked
        if fault:
            fault(reply)
        self._send(reply)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _receive(self, size):
        if not self.server.upload_rate:
            return self.rfile.read(size)
        blocks = []
        for start in range(0, size, 16384):
            blocks.append(self.rfile.read(min(16384, size - start)))
            time.sleep(16384 / self.server.upload_rate)
        return b"".join(blocks)

    def _send(self, reply):
        if not reply.silent:
            self.send_response_only(reply.status)
            for name, value in (reply.headers | {"content-length": len(reply.body)}).items():
                self.send_header(name, value)
            self.end_headers()
            body = reply.body[: reply.stop_at]
            step = 16384 if reply.rate else max(len(body), 1)
            began = time.monotonic()
            for start in range(0, len(body), step):
                self.wfile.write(body[start : start + step])
                if reply.rate:
                    time.sleep(max(0, began + (start + step) / reply.rate - time.monotonic()))
            if reply.stop_at is None:
                return
        self.close_connection = True
        if reply.then == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif reply.then == "stall":
            self.server.closing.wait(60)
        elif reply.then == "drip headers":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nx-endless: ")
            while not self.server.closing.wait(0.05):
                self.wfile.write(b"x")
        elif reply.then == "drip":
            for byte in reply.body[reply.stop_at :]:
                self.wfile.write(bytes([byte]))
                if self.server.closing.wait(0.1):
                    return


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root=None, upstream=None, tls=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root, self.upstream = root, upstream
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.log, self._faults, self.policy = [], [], lambda method, path: None
        self.upload_rate = None

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def inject(self, part, fault, times=1, method="GET"):
        """Apply the fault to the next `times` requests whose path holds `part`."""
        self._faults.append([part, fault, times, method])

    def next_fault(self, method, path):
        for entry in self._faults:
            if entry[0] in path and entry[2] > 0 and entry[3] == method:
                entry[2] -= 1
                return entry[1]
        return self.policy(method, path)

    def requests(self, part=""):
        return [entry for entry in self.log if part in entry.path]

    def answer(self, method, target, asked, sent):
        if self.upstream:
            return self._forward(method, target, asked, sent)
        file = Path(self.root, unquote(urlsplit(target).path).lstrip("/"))
        if not file.is_file():
            return Reply(404, {}, b"<html>Not found</html>")
        return ranged(file.read_bytes(), asked)

    def _forward(self, method, target, asked, sent):
        connection = http.client.HTTPConnection(self.upstream)
        # The GCS emulator knows no ETags, unlike the real service, so ranges are served here.
        media = "alt=media" in target
        withheld = ("expect", *["range"] * media)
        connection.request(method, target, sent, {k: asked[k] for k in asked.keys() - withheld})
        answer = connection.getresponse()
        dropped = ("connection", "transfer-encoding", "content-length")
        headers = {k.lower(): v for k, v in answer.getheaders() if k.lower() not in dropped}
        reply = Reply(answer.status, headers, answer.read())
        connection.close()
        return ranged(reply.body, asked) if media and reply.status == 200 else reply


def ranged(data, asked):
    headers = {"etag": f'"{hashlib.md5(data).hexdigest()}"'}
    if asked.get("if-match", headers["etag"]) != headers["etag"]:
        return Reply(412, {}, b"")
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", asked.get("range", ""))):
        return Reply(200, headers, data)
    if (start := int(span[1])) >= len(data):
        return Reply(416, {}, b"")
    last = min(int(span[2] or len(data)), len(data) - 1)
    headers["content-range"] = f"bytes {start}-{last}/{len(data)}"
    return Reply(206, headers, data[start : last + 1])


def as_the_hub(method, path):
    def answer(reply):
        reply.headers["x-repo-commit"] = "a" * 40
        if "/gated/" in path:
            reply.status, reply.headers["x-error-code"] = 403, "GatedRepo"
        elif "/denied/" in path:
            reply.status = 403
        elif reply.status == 404:
            reply.headers["x-error-code"] = (
                "EntryNotFound" if "/v1/" in path else "RevisionNotFound"
            )
        if method == "HEAD":
            reply.stop_at, reply.headers["connection"] = 0, "close"

    return answer
