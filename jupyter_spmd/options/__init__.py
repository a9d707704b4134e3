"""What the user has asked for, on a line or in a profile."""
