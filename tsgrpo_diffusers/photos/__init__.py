"""Image files: finding, reading and writing them with their depth, color encoding and metadata."""
