"""Other people's protocols. Each only translates: it starts, reads and decides runs through `Call`."""
