"""What watches a run: the probes, torch's warning, call sites, scopes, allowances and traces."""
