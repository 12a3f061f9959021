"""Writes spans to a file as one OTLP JSON request, the format of Jaeger's file upload."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from agentwatch._telemetry import otlp
from agentwatch._telemetry.resource import ResourceBuilder
from agentwatch._telemetry.spans import Span


class OtlpFile:
    def __init__(self, path: Path) -> None:
        self._resources = ResourceBuilder()
        # The file has mode 0600 like the store, because spans can contain content.
        self._file = open(path, "wb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
        self._file.write(b'{"resourceSpans":[')
        self._separator = b""

    def send_batch(self, batch: Sequence[Span], on_transmit: Callable[[], None] = lambda: None) -> None:
        on_transmit()
        for resource_spans in otlp.convert_to_json(otlp.build_request(batch, self._resources))[
            "resourceSpans"
        ]:
            self._file.write(self._separator + msgspec.json.encode(resource_spans))
            self._separator = b","

    def close(self) -> None:
        with self._file:
            self._file.write(b"]}\n")
