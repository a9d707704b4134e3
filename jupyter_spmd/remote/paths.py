"""Where our code lies on a node. Users' frames are told from ours by these paths."""

import os

OUR_CODE = os.path.dirname(__file__)
BUNDLE = os.path.dirname(os.path.dirname(OUR_CODE))  # the zip
TORCH_WRAPPERS = tuple(os.path.join(OUR_CODE, "engine", n) for n in ("distributed", "recovery"))
SCRIPT_ENGINE = os.path.join(OUR_CODE, "engine", "scripts", "main.py")
