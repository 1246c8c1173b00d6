"""What the stand-ins for other packages share."""
