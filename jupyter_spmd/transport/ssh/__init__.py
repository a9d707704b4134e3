"""One SSH login, by paramiko or by OpenSSH's client."""
