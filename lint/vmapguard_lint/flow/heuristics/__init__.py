"""Guesses at what code intends. Each one only withholds findings that would mostly be false alarms."""
