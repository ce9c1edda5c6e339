"""Where unibus keeps data beside the broker: dedup records and large payloads."""
