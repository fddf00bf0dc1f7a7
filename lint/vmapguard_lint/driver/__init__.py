"""From paths to findings: settings, jobs, the cache, suppressions and the baseline."""
