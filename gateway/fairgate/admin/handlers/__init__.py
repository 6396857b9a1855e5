"""The admin API's handlers."""
