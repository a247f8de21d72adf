"""A runtime monitor, data logger and continuous verifier. __init__.pyi lists the public names."""

import os

import lazy_loader

# In a checkout, monitor/, vehicle/, offline_verify/ and configs/ lie beside this folder and not in it.
if not os.path.isdir(os.path.join(__path__[0], "vehicle")):
    __path__.append(os.path.dirname(__path__[0]))

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
