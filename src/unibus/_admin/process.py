"""Signals, for a front end that owns its process."""

from unibus._engine.process import on_signals as on_signals
from unibus._engine.process import run_until_signalled as run_until_signalled
