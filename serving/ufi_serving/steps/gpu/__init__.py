"""The steps on a GPU."""
