"""Parsers of model requests, responses and streams, one per wire format; token estimates and prices."""
