"""Three ways to work the attention out. contract.py says what the two fast ones must do."""
