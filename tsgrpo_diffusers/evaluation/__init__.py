"""Scoring models, the branching analysis, and their tables and figures."""
