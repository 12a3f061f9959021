"""Builds the resource attributes, which identify the process that produced a span."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from agentwatch._telemetry import attributes as names
from agentwatch._telemetry import environment
from agentwatch._telemetry.spans import Attributes, Span


class ResourceBuilder:
    def __init__(self) -> None:
        self._configured_attributes = environment.read_resource_attributes()

    def group_spans(self, batch: Iterable[Span]) -> Iterator[tuple[Attributes, list[Span]]]:
        """Group `batch` by process, and return the resource attributes and the spans of each group."""
        groups: defaultdict[tuple[str, str, int], list[Span]] = defaultdict(list)
        for span in batch:
            groups[span.run.service, span.run.host, span.run.pid].append(span)
        return ((self.build_attributes(*process), spans) for process, spans in groups.items())

    def build_attributes(self, service: str, host: str, pid: int) -> Attributes:
        attributes = {
            names.SDK_LANGUAGE: "python",
            names.HOST_NAME: host,
            names.PROCESS_ID: pid,
        } | self._configured_attributes
        attributes[names.SERVICE_NAME] = service or attributes.get(names.SERVICE_NAME, "unknown_service")
        return attributes
