"""Serializes values as masked JSON for replay, and stores the subtrees that calls share only once."""
