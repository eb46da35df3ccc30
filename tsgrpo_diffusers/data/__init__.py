"""Datasets, directory layouts and sample images."""
