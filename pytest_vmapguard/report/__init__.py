"""Records as text, JSON, annotations and trace files."""
