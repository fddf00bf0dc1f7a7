"""Generates the catalog's data from the installed torch."""
