"""What is done to a parsed frame: checks, disorder and primitive cells. It imports no other part of io."""
