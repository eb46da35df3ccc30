"""Pretraining of the compact model from well-lit images, with simulated darkness and noise."""
