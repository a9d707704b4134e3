"""Work that is done beside a running cell: at once, or between two steps of its loop."""
