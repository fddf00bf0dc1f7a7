"""File formats that the plugin and the linter share."""
