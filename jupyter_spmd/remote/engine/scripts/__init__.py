"""An engine that runs a script, as torchrun would."""
