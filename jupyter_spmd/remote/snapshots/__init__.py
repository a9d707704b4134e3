"""A rank's state as a list of items, in the node's memory and on the disk. It needs torch."""
