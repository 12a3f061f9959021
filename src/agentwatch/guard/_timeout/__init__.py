"""Step timeouts and their enforcement by a signal, a task cancellation, or bounded HTTP I/O."""
