"""Tab completion and help from a rank's live variables, without running any of the user's code.

IPython's completer and inspector evaluate properties, print values and import modules. On one rank
alone, any of those could start a collective, make a CUDA context or let the ranks drift apart.
"""
