"""From flags and config files to a Recipe."""
