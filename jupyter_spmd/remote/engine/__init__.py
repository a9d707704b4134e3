"""The engine process: one rank."""
