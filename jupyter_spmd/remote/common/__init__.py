"""What several of the remote processes use."""
