"""What the client needs of a front end: progress, prompts and interrupts."""
