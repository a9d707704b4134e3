"""jupyter_spmd beside its peers, each through a real kernel: `make bench`."""
