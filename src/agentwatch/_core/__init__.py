"""Runs, steps, admission and halts. Features plug in as guards, middleware and listeners."""
