"""Runs, leases, replay and workers. The engine runs programs and knows nothing about models."""
