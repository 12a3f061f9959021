"""The masking that agentwatch applies to everything it stores, logs or exports."""

from agentwatch._payloads import mask

__all__ = ["mask"]
