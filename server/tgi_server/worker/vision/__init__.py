"""The worker's side of images: preprocessing them and running the vision encoder."""
