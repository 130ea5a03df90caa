"""What a run prints, for the command and the Python functions alike."""
