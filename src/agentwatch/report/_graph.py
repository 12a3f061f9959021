"""Lays out the message graph: agents on a circle, with one edge per sender and recipient."""

import cmath
import math
import re
import statistics
from collections import Counter
from typing import NamedTuple

from agentwatch._diagnosis.traffic import Pair, Traffic
from agentwatch._formatting import format_duration

_MAX_AGENTS = 64
_MAX_PAIRS = 400
_MAX_HORIZONTAL_LABELS = 12  # with more agents, labels are rotated radially so that they do not overlap
_RADIUS = 140


class Node(NamedTuple):
    agent_index: int  # in `Traffic.agents`
    name: str
    x: float
    y: float
    size: float
    label_transform: str
    label_anchor: str
    sent: int
    received: int


class Edge(NamedTuple):
    sender: int
    recipient: int
    path: str
    head: str
    width: float
    pair: Pair


class PairRow(NamedTuple):
    sender: int
    recipient: int
    pair: Pair
    round_trip: str  # the median
    delivery_errors: str


class Graph(NamedTuple):
    nodes: list[Node]
    edges: list[Edge]
    pair_rows: list[PairRow]
    is_dense: bool


def sort_agents(agents: list[str]) -> list[str]:
    """Return `agents` unchanged if there are few, or else in natural sort order (9 before 10)."""
    if len(agents) <= _MAX_HORIZONTAL_LABELS:
        return agents
    return sorted(agents, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def build_graph(traffic: Traffic) -> Graph:
    agent_indexes = {name: agent_index for agent_index, name in enumerate(traffic.agents)}
    sent = Counter(message.sender for message in traffic.messages)
    received = Counter(message.recipient for message in traffic.messages)
    message_counts = dict((sent + received).most_common(_MAX_AGENTS))
    names = [name for name in traffic.agents if name in message_counts]
    is_dense = len(names) > _MAX_HORIZONTAL_LABELS
    nodes = {}
    for position, name in enumerate(names):
        angle = math.pi + math.tau * position / len(names)  # clockwise from the left
        center = cmath.rect(_RADIUS if len(names) > 1 else 0, angle)
        size = round(
            (3 if is_dense else 8) * (1 + math.sqrt(message_counts[name] / max(message_counts.values()))), 1
        )
        label = _compute_label_layout(center, angle, size, is_dense)
        x = round(center.real, 1)
        y = round(center.imag, 1)
        nodes[name] = Node(agent_indexes[name], name, x, y, size, *label, sent[name], received[name])
    # Pairs with lost messages have priority, regardless of their message count.
    pairs = sorted(traffic.pairs, key=lambda pair: not pair.gaps)[:_MAX_PAIRS]
    max_message_count = max((len(pair.messages) for pair in pairs), default=1)
    edges = [
        _build_edge(
            nodes[pair.sender], nodes[pair.recipient], pair, len(pair.messages) / max_message_count, is_dense
        )
        for pair in reversed(pairs)
        if pair.sender in nodes and pair.recipient in nodes
    ]
    pair_rows = [
        PairRow(
            agent_indexes[pair.sender],
            agent_indexes[pair.recipient],
            pair,
            _format_round_trip(pair),
            _format_delivery_errors(pair),
        )
        for pair in pairs
    ]
    return Graph(list(nodes.values()), edges, pair_rows, is_dense)


def _compute_label_layout(center: complex, angle: float, size: float, is_dense: bool) -> tuple[str, str]:
    """Return the SVG `transform` and `text-anchor` of the label of the node at `center`."""
    cosine = math.cos(angle)
    is_top_or_bottom = abs(cosine) < 0.2 and not is_dense
    position = _format_point(center + cmath.rect(size + (12 if is_top_or_bottom else 6), angle))
    rotation = (math.degrees(angle) + 180 * (cosine < 0)) % 360 if is_dense else 0
    return (
        f"translate({position}) rotate({rotation:.0f})",
        "middle" if is_top_or_bottom else "end" if cosine < 0 else "start",
    )


def _build_edge(sender: Node, recipient: Node, pair: Pair, weight: float, is_dense: bool) -> Edge:
    start = complex(sender.x, sender.y)
    end = complex(recipient.x, recipient.y)
    width = 0.6 + weight * (1.2 if is_dense else 3)
    if sender is recipient:
        # Draw a self-loop on the side that is free of the label and the other edges.
        direction = (-1 if is_dense else 1j) * start / abs(start) if start else 1
        control_points = [
            start + direction * (4 * sender.size + 8) * cmath.rect(1, angle) for angle in (-0.6, 0.6)
        ]
    else:
        # Offset the curve sideways, so that the two directions of a pair do not overlap.
        middle = (start + end) / 2
        control_points = [middle * (0.4 if is_dense else 0.9) + (end - start) * 0.14j]
    start_direction, end_direction = (
        cmath.rect(1, cmath.phase(vector)) for vector in (control_points[0] - start, end - control_points[-1])
    )
    tip = end - end_direction * (recipient.size + 2)
    length = 3.5 + 2 * width
    base = tip - end_direction * length
    curve = " ".join(map(_format_point, [*control_points, base]))
    origin = _format_point(start + start_direction * (sender.size + 2))
    path = f"M{origin} {'C' if sender is recipient else 'Q'}{curve}"
    head = " ".join(
        map(
            _format_point, [tip, base + end_direction * length * 0.45j, base - end_direction * length * 0.45j]
        )
    )
    return Edge(sender.agent_index, recipient.agent_index, path, head, round(width, 1), pair)


def _format_point(point: complex) -> str:
    return f"{point.real:.1f},{point.imag:.1f}"


def _format_round_trip(pair: Pair) -> str:
    return format_duration(statistics.median(pair.round_trips)) if pair.round_trips else ""


def _format_delivery_errors(pair: Pair) -> str:
    counts = {"lost": pair.gaps, "duplicated": pair.duplicates, "late": pair.reordered, "unread": pair.unread}
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
