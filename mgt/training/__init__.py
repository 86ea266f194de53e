"""One loop, and the stages that each model gives it."""
