"""Files of rows, and how a row becomes a prompt or a sample."""
