"""pdb on a rank."""
