"""Small helpers for text, tensors, time and memory."""
