"""What the guard and the linter share: settings, files, the baseline's format and terminal text."""
