"""Readers that list clips from tables, directories, annotation files and public data sets."""
