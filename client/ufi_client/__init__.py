"""The SDK: screen images through a Triton ensemble, an embedded one or a remote one."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so that `ufi-client --help` need not load gRPC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
