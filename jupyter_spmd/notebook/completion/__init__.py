"""Tab and Shift-Tab in cells that run on the ranks."""
