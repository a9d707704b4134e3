"""The agent process: one for each node. It starts the engines, and speaks for them to the hub."""
