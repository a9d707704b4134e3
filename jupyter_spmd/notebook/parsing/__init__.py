"""Reading a magic's line."""
