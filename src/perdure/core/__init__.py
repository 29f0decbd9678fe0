"""Events, messages, errors and limits. Nothing here does I/O."""
