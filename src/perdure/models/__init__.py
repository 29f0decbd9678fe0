"""Models: one file per wire protocol."""
