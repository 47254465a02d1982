"""The training loop and the other commands, with their run folder, reports and ranks."""
