"""Selects the hash keys of a process that reads a store."""

from agentwatch._hash_keys import HashKey, derive_key, get_export_key, list_shared_key_ids, read_store_key
from agentwatch._internal_errors import report_error, warn_once
from agentwatch._journal.store import Store
from agentwatch._runtime.registry import registry


def get_reader_key(store: Store) -> HashKey:
    """Return the key for hashes that this process exports from `store`. Warn if its agents use another."""
    shared_key = registry.get_settings().hash_key
    key = None if shared_key is None else derive_key(shared_key)
    used_ids = list_shared_key_ids(store.directory)
    if used_ids and (key is None or key.compute_id() not in used_ids):
        _warn_of_missing_key(store, "These hashes will not match the ones that they exported")
    return key or get_export_key(store.directory, None, report_error)


def list_search_keys(store: Store) -> list[HashKey]:
    """Return the keys known to this process with which hashes of `store` may have been exported."""
    shared_key = registry.get_settings().hash_key
    keys = [
        None if shared_key is None else derive_key(shared_key),
        read_store_key(store.directory),
    ]
    return [key for key in keys if key is not None]


def warn_of_unsearched_keys(store: Store, keys: list[HashKey]) -> None:
    if list_shared_key_ids(store.directory) - {key.compute_id() for key in keys}:
        _warn_of_missing_key(store, "The hashes that they exported cannot be found")


def _warn_of_missing_key(store: Store, consequence: str) -> None:
    warn_once(
        "hash_key",
        f"Agents that record to {store.directory} have used a hash_key that is not set here. "
        f"{consequence}. Set AGENTWATCH_HASH_KEY to their key.",
    )
