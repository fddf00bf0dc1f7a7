"""Thin wrappers of torch's private API. They know nothing of the guard."""
