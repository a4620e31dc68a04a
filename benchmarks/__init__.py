"""Benchmarks of speed, each against a baseline library, and of prediction quality."""
