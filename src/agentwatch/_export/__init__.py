"""Exports the journal's records to a collector as spans, also after the process has exited."""
