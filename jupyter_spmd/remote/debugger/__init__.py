"""pdb on the ranks, and the hub's record of who is at each rank's prompt."""
