"""Ways to reach the machine that jobs are submitted from."""
