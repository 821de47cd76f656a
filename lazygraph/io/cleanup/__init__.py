"""What is done to a parsed frame: checks, disorder and primitive cells. It may import `formats`."""
