"""The kernel's half of the JupyterLab extension."""
