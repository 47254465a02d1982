"""All that a first run on a GPU should answer, in 10 minutes on one H100 and with no network."""
