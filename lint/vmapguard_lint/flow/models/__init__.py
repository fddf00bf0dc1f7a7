"""What calls into torch, numpy and Python's own library do. `externals` is the way in."""
