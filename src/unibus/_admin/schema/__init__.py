"""An application as an AsyncAPI document, and the changes between two of those."""
