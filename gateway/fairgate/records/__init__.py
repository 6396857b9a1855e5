"""What is kept on record: usage, budgets, the audit log, alerts and exports."""
