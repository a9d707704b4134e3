"""The magics. They parse their line and call the client, and hold no logic."""
