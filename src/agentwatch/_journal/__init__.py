"""The store: an append-only journal with many writer processes, and the index that readers build."""
