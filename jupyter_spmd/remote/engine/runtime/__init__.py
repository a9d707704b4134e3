"""A rank's interrupts, standard streams, prompts, tracebacks and exit."""
