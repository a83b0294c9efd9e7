"""The files of Hugging Face models, and the layouts of FP8 checkpoints."""
