"""Running a cell or script on the ranks, following it, and debugging it."""
