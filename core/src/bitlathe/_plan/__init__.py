"""From a Recipe to a Plan. Nothing here reads a weight."""
