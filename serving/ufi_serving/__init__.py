"""The Triton side: the steps of the ensemble, its repository, and the embedded server."""
