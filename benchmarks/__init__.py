"""Speed, accuracy and resource measurements. See README.md."""
