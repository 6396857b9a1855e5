"""Finds secrets and personal data, and judges texts. What follows is for the gateway to do."""
