"""The composition root: connects the core to its features, outputs and background threads."""
