"""LLM steps: their nesting, usage, streams, retries and fallbacks."""
