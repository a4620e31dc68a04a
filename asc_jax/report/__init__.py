"""Renders tables, figures and HTML pages from the files of a run."""
