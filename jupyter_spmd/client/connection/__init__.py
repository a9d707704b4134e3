"""The link to an allocation's hub, kept up through drops until the job ends."""
