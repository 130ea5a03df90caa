"""Finding installed plugins, and calling the selected ones."""
