"""Taking an allocation's options from a job script. It is only read, and never run here."""
