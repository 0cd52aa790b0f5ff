"""Files that hold models. A container arranges bytes; it never decodes a weight."""
