"""The dialogue model: the terms of a consultation, and their statuses."""
