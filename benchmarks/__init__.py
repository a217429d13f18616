"""Speed, accuracy and resource measurements. See README.md."""

import os

os.environ |= {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}  # The peers then attempt no telemetry.
