"""Ollama builds prompts with Go templates, and models come with Jinja ones.

`translation.py` derives the one from the other. It renders chats whose texts are markers
(`probes.py`), and cuts the prompts at those markers (`learning.py`). The result is a tree
(`tree.py`) that can be printed as Go, and also rendered in Python, so that other chats
(`checks.py`) can test it where Ollama is not installed.
"""
