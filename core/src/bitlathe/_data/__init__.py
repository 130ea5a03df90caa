"""From files, data sets and lists to batches of tokens."""
