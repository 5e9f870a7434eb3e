"""The server imports this only for speech. PyPI's build is made for CUDA."""

import sys
from unittest.mock import MagicMock

functional = sys.modules["torchaudio.functional"] = MagicMock()
