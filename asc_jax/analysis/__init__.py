"""Computes metrics, confidence intervals and comparisons from stored scores."""
