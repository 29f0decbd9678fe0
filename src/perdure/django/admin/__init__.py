"""Django's admin for runs, conversations and approvals."""
