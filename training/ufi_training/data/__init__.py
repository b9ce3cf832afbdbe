"""From label sheets to training samples."""
