"""What is kept on disk: cached stages, runs, saved models and pretrained weights."""
