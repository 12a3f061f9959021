"""Provides an OTLP/HTTP collector on loopback that a test can delay, stall, stop and restart."""

import gzip
import threading
import time
import zlib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.programs import find_free_port


@dataclass
class ReceivedSpan:
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    resource: dict
    message: object  # the protobuf span, for the remaining fields


@dataclass
class Request:
    path: str
    headers: object
    body: bytes


class Collector:
    """Records OTLP requests.

    `responder` receives each `Request`, and returns None to accept it, or a tuple of status, headers and
    body.
    """

    def __init__(self, responder=lambda request: None, delay=0):
        self.responder = responder
        self.delay = delay
        self.requests = []
        self.accepted = []
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}
        self._stopping = threading.Event()

    def __enter__(self):
        self._stopping.clear()
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.collector = self
        self._server.handle_error = lambda *_: None  # ignores client disconnects
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._server.shutdown()
        self._server.server_close()

    def stall_request(self, request):
        """Block until the collector stops. Use it as the `responder` to simulate an unresponsive server."""
        self._stopping.wait()
        return 503, {}, b""

    @property
    def spans(self):
        bodies = [request.body for request in self.accepted if "metrics" not in request.path]
        return [span for body in bodies for span in extract_spans(ExportTraceServiceRequest.FromString(body))]


def extract_spans(request):
    return [
        ReceivedSpan(
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            decode_attributes(span.attributes),
            decode_attributes(resource_spans.resource.attributes),
            span,
        )
        for resource_spans in request.resource_spans
        for scope_spans in resource_spans.scope_spans
        for span in scope_spans.spans
    ]


def decode_attributes(attributes):
    return {pair.key: _decode_value(pair.value) for pair in attributes}


def _decode_value(message):
    kind = message.WhichOneof("value")
    return (
        list(map(_decode_value, message.array_value.values))
        if kind == "array_value"
        else getattr(message, kind)
    )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        collector = self.server.collector
        decompress = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = Request(self.path, self.headers, decompress[self.headers["Content-Encoding"]](body))
        collector.requests.append(request)
        time.sleep(collector.delay)
        response = collector.responder(request)
        if response is None:
            collector.accepted.append(request)
        status, headers, body = response or (200, {"Content-Type": "application/x-protobuf"}, b"")
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
