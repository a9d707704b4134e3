"""What both halves agree on: messages, stored formats, rank sets and errors."""
