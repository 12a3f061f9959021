"""Integrations with agent frameworks, one module each. Import a module and call its `instrument()`."""
