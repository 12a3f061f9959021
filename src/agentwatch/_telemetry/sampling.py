"""Implements head sampling for OTEL_TRACES_SAMPLER. It affects only export, not the journal or the guards."""

lazy from importlib.metadata import entry_points

from agentwatch._telemetry import environment

_VARIABLE = "OTEL_TRACES_SAMPLER"
_RATES = {"always_on": 1.0, "always_off": 0.0, "traceidratio": None}
_SUPPORTED_SAMPLERS = [prefix + name for prefix in ("", "parentbased_") for name in _RATES]
_ID_RANGE = 2**64


class Sampler:
    """Reproduces the SDK's sampling decisions without importing it, so that services in one trace agree."""

    def __init__(self) -> None:
        name = environment.read_variable(_VARIABLE).lower() or "parentbased_always_on"
        # A plug-in sampler is valid, but works only in the application's provider.
        self.unsupported_name = name if name not in _SUPPORTED_SAMPLERS and _is_installed(name) else None
        default = "parentbased_always_on"
        name = (
            default
            if self.unsupported_name
            else environment.read_choice(_VARIABLE, _SUPPORTED_SAMPLERS, default)
        )
        rate = _RATES[name.removeprefix("parentbased_")]
        if rate is None:
            rate = environment.read_number(f"{_VARIABLE}_ARG", 1.0, maximum=1)
        self._follows_parent = name.startswith("parentbased_")
        self._upper_bound = round(rate * _ID_RANGE)

    def should_sample(self, trace_id: int, parent_sampled: bool | None) -> bool:
        if self._follows_parent and parent_sampled is not None:
            return parent_sampled
        return trace_id % _ID_RANGE < self._upper_bound


def _is_installed(name: str) -> bool:
    return bool(entry_points(group="opentelemetry_traces_sampler", name=name))
