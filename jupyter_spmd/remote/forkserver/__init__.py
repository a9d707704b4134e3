"""The fork server process: it imports torch once, and forks a node's engines."""
