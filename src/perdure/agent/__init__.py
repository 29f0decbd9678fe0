"""Agents: tools, the loop, history and typed output."""
