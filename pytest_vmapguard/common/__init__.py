"""What the guard and the linter share. It needs neither torch nor pytest."""
