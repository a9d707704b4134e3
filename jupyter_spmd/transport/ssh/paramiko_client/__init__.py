"""The default SSH client. Nothing outside this folder imports paramiko."""
