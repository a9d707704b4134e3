"""A job's folder and its life: submitting it, finding it, waiting for it, and why it ended."""
