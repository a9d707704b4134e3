"""Messages between the remote processes. All run from one zip, so these have no version."""
