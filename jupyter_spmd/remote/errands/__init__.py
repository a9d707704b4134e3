"""What an agent does for the notebook beside the ranks: files and ports."""
