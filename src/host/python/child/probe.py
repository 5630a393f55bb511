"""Prints whether this interpreter has Salt, without the second that importing it takes."""

import importlib.util

print("salt" if importlib.util.find_spec("salt") else "none")
