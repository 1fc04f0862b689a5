"""A relay in front of the server, which notes the requests and the events that clients send."""

import email
import json
import socket
import socketserver
import threading
from contextlib import suppress

import h11
from websockets.frames import Opcode
from websockets.protocol import SERVER, Protocol


class Recorder(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.server_port, self.port, self.requests = server_port, self.server_address[1], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def save(self, path):
        """Those since the last call, each once."""
        lines = dict.fromkeys(json.dumps(each, separators=(",", ":")) for each in self.requests)
        self.requests.clear()
        if lines:
            path.write_text("".join(f"{line}\n" for line in lines))


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.server_port)) as server:
            threading.Thread(target=_copy, args=(server, self.request), daemon=True).start()
            _copy(self.request, server, _Reader(self.server.requests).take)


def _copy(source, target, watch=lambda data: None):
    with suppress(OSError):
        while data := source.recv(2**16):
            watch(data)
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class _Reader:
    def __init__(self, requests):
        self._requests, self._connection = requests, h11.Connection(h11.SERVER)
        self._head, self._body, self._socket = None, b"", Protocol(SERVER, max_size=None)

    def take(self, data):
        if self._head and b"upgrade" in dict(self._head.headers):
            self._take_events(data)
        else:
            self._take_requests(data)

    def _take_events(self, data):
        """Without their sound."""
        self._socket.receive_data(data)
        for frame in self._socket.events_received():
            if frame.opcode is Opcode.TEXT:
                event = json.loads(frame.data)
                if "audio" in event:  # They are then all the same, and only the first is kept.
                    event |= {key: "" for key in ("audio", "event_id") if key in event}
                self._requests.append({"path": self._head.target.decode(), "event": event})

    def _take_requests(self, data):
        self._connection.receive_data(data)
        while (event := self._connection.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Request):
                self._head, self._body = event, b""
            elif isinstance(event, h11.Data):
                self._body += event.data
            else:
                if self._body:
                    self._requests.append(_described(self._head, self._body))
                self._connection = h11.Connection(h11.SERVER)


def _described(head, body):
    """Of an uploaded file, only the name is kept."""
    path, content_type = head.target.decode(), dict(head.headers).get(b"content-type", b"")
    if not content_type.startswith(b"multipart/"):
        return {"path": path, "json": json.loads(body)}
    form = email.message_from_bytes(b"Content-Type: %b\r\n\r\n%b" % (content_type, body))
    fields = [
        [
            part.get_param("name", header="content-disposition"),
            part.get_filename() or part.get_payload(),
        ]
        for part in form.get_payload()
    ]
    return {"path": path, "form": fields}
