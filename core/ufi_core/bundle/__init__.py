"""A trained model on disk, and running its graphs."""
