"""Files and ports, which an agent serves to the notebook without the ranks."""
