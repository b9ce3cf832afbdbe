"""What screening, training and export share: images, geometry, decisions and file formats."""
