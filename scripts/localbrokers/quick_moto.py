"""Run the script that follows, once moto has stopped repeating work on every request.

It lists its own folder twice and inspects a class each time, which is a third of its CPU.
"""

import functools
import runpy
import sys
from typing import Any

import moto.backends
import moto.core.responses

if __name__ == "__main__":
    backends: Any = moto.backends
    responses: Any = moto.core.responses
    modules = frozenset(backends.list_of_moto_modules())
    backends.list_of_moto_modules = lambda: modules
    responses.method_names_from_class = functools.cache(responses.method_names_from_class)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
