"""Maps journal records to spans, metrics and log events."""
