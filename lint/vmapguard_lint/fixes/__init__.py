"""Fixes: what to change for a finding, and changing it without touching any other byte."""
