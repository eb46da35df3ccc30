"""Helpers with no knowledge of models or image formats. One job per module."""
