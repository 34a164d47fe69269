"""A proxy on loopback in front of an object store: it counts, delays and breaks requests."""

import re
import socket
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_CHUNK = 256 << 10


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    sent: int = 0
    """Bytes of the request's body."""
    received: int = 0
    """Bytes of the answer's body."""
    status: int = 0

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def is_part(self):
        return bool(re.search(r"partNumber=|comp=block&|name=.*/\d+\.\d+$", self.target))

    @property
    def is_copy(self):
        return self.is_part and "x-amz-copy-source" in self.headers

    @property
    def range(self):
        return self.headers.get("range") or self.headers.get("x-ms-range")

    @property
    def is_read(self):
        return self.method == "GET" and "claim" not in self.path and bool(self.range)


@dataclass(frozen=True)
class Refusal:
    status: int
    code: str
    message: str = "Injected"


_CODES = {503: "SlowDown", 403: "AccessDenied", 507: "XMinioStorageFull"}


class Outage:
    """A `fault` for every request, for so many seconds from the first one that `begins` it."""

    def __init__(self, fault, seconds, begins):
        self._fault, self._seconds, self._begins, self.began = fault, seconds, begins, None

    def __call__(self, request):
        if self.began is None and self._begins(request):
            self.began = time.monotonic()
        is_out = self.began is not None and time.monotonic() < self.began + self._seconds
        return self._fault if is_out else None


class Proxy(socketserver.ThreadingTCPServer):
    """Set `delay` (seconds a request), `rate` (bytes a second, both ways together) or `fault`.

    `fault(request)` returns None, a status or a Refusal to answer with, "reset" (before the server
    sees the request), "lose" (after it has acted), "cut" (halfway through the answer) or "hang".
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.server_port, self.requests = server_port, []
        self.delay, self.rate, self.fault = 0, None, lambda request: None
        self.ended = threading.Event()
        self.under_way = set()
        self._lock, self._free_at = threading.Lock(), 0

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.server_address[1]}"

    def wait_for_link(self, nbytes):
        if self.rate:
            with self._lock:
                # A few milliseconds of credit make up for sleeping too long.
                start = max(self._free_at, time.monotonic() - 0.005)
                until = self._free_at = start + nbytes / self.rate
            time.sleep(max(0, until - time.monotonic()))


@contextmanager
def running_proxy(server_port):
    with Proxy(server_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.ended.set()
            proxy.shutdown()


def _read_head(stream):
    """Return the raw head, the words of its first line and its headers."""
    lines = []
    while (line := stream.readline()) != b"\r\n":
        if not line:
            raise ConnectionError
        lines.append(line)
    fields = (line.decode().partition(":") for line in lines[1:])
    headers = {name.lower(): value.strip() for name, _, value in fields}
    return b"".join(lines) + b"\r\n", lines[0].decode().split(), headers


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.buffer = memoryview(bytearray(_CHUNK))
        address = ("127.0.0.1", self.server.server_port)
        with suppress(OSError), socket.create_connection(address) as self.upstream:
            self.upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self.upstream.makefile("rb") as self.answers:
                while self.rfile.peek(1) and self.counted_exchange():
                    pass
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def counted_exchange(self):
        self.server.under_way.add(self)
        try:
            return self.exchange()
        finally:
            self.server.under_way.discard(self)

    def exchange(self):
        head, (method, target, _), headers = _read_head(self.rfile)
        request = Request(method, target, headers, int(headers.get("content-length", 0)))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        time.sleep(self.server.delay)
        if fault == "hang":
            self.server.ended.wait()
        if fault in ("reset", "hang"):
            return False
        if "expect" in headers:
            self.connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if isinstance(fault, int):
            fault = Refusal(fault, _CODES.get(fault, "Fault"))
        if isinstance(fault, Refusal):
            self.relay(self.rfile, None, request.sent)
            self.refuse(request, fault)
            return True
        self.upstream.sendall(head)
        self.relay(self.rfile, self.upstream, request.sent)
        while request.status < 200:
            head, words, headers = _read_head(self.answers)
            request.status = int(words[1])
        return fault != "lose" and self.answer(request, head, headers, cut=fault == "cut")

    def answer(self, request, head, headers, *, cut):
        chunked = request.method != "HEAD" and headers.get("transfer-encoding") == "chunked"
        length = 0 if request.method == "HEAD" else int(headers.get("content-length", 0))
        request.received = length // 2 if cut else length
        self.connection.sendall(head)
        self.relay(self.answers, self.connection, request.received)
        while chunked and not cut:
            line = self.answers.readline()
            self.connection.sendall(line)
            self.relay(self.answers, self.connection, int(line, 16) + 2)
            chunked = int(line, 16) > 0
        return not cut

    def refuse(self, request, refusal):
        request.status = refusal.status
        body = f"<Error><Code>{refusal.code}</Code><Message>{refusal.message}</Message></Error>"
        head = (
            f"HTTP/1.1 {refusal.status} Refused\r\nContent-Type: application/xml\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        self.connection.sendall((head + body * (request.method != "HEAD")).encode())

    def relay(self, source, sink, length):
        while length:
            count = source.readinto(self.buffer[: min(length, _CHUNK)])
            if not count:
                raise ConnectionError
            self.server.wait_for_link(count)
            if sink is not None:
                sink.sendall(self.buffer[:count])
            length -= count
