"""Full capture of steps, the recording format, and replay."""
