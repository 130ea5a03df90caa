"""Reading a model: its files, its skeleton, its layout and its weights."""
