"""All of `optimize`: propose plans, time and score their engines, and choose one."""
