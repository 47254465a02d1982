"""Token ids in, sampled ids and their log-probs out."""
