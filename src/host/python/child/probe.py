"""Prints whether this interpreter has Salt, and which, without the second that importing it takes."""

import importlib.util
import os

spec = importlib.util.find_spec("salt")
if not spec or not spec.origin:
    print("none")
else:
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "_version.txt"), encoding="utf-8") as record:
            print("salt", record.read().strip())
    except OSError:
        import salt.version

        print("salt", salt.version.__version__)
