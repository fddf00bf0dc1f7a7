"""The checks. Each yields findings and what it could not decide; silence means that it passed."""
