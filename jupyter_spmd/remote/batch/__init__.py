"""What a batch job runs on its nodes. It needs the standard library alone."""
