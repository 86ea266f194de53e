"""The mention model: it reads a dialogue once, marks each mention and gives it a status."""
