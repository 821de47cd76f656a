"""What `lazygraph train` does. `command.py` shows the steps in order."""
