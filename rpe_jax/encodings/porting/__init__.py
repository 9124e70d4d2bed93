"""The rotary encodings of published checkpoints, and their conversion to STRING."""
