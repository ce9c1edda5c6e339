"""Delivers webhooks for many tenants."""
