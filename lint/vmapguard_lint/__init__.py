"""The linter: reads code, and imports neither torch nor the code that it reads."""
