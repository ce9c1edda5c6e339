"""When a handler may be called, and for which messages: pauses, rates and filters."""
