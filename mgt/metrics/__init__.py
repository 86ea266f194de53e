"""Scores, as the papers compute them."""
