"""The CLI commands, one per module. `name.py` defines `name()`, and may set click's `CONTEXT_SETTINGS`."""
