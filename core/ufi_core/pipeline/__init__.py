"""The stages of one image, wired once in `stages`."""
