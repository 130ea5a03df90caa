"""Writing checkpoints safely, and reading them back."""
