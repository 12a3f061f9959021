"""Offline replay of recorded runs, and fault injection."""

from agentwatch._replay.errors import RecordingError, ReplayMismatch
from agentwatch._replay.replay import Replay
from agentwatch.testing._episodes import Episode, Episodes, episodes
from agentwatch.testing._faults import Fault, Faults, faults
from agentwatch.testing._injection import InjectedError
from agentwatch.testing._sources import replay, save
from agentwatch.testing._watched import Watched

__all__ = [
    "Episode",
    "Episodes",
    "Fault",
    "Faults",
    "InjectedError",
    "RecordingError",
    "Replay",
    "ReplayMismatch",
    "Watched",
    "episodes",
    "faults",
    "replay",
    "save",
]
