"""A rank's IPython shell."""
