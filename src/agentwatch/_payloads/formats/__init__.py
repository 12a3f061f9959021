"""Scanners for text formats that label a value as a credential, one module per family of formats.

Where possible, a pattern starts with a literal, which `re` searches for quickly, and has bounded lookahead
and lookbehind. The scan time is therefore linear in the length of the text.
"""
