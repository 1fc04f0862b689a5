"""All that is specific to a model. Installed as `omni_stages`."""

import os

# ONNX Runtime uploads usage events to Microsoft, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
