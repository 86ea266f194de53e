"""The span model: the mentions of a report, and their codes."""
