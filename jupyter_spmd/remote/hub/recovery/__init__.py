"""The hub's part in recovery: `coordinator` carries out what `detector` and `outcome` decide."""
