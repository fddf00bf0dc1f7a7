"""The interpreter's values and state. It knows neither Python's syntax nor any library."""
