"""GPTModel from a config, Hugging Face weights both ways, optimizers and checkpoints."""
