"""A cell's output: the widget while it runs, and what is saved when it ends."""
