"""The meaning of Python itself: names, statements, expressions, functions and classes."""
