"""What `lazygraph bench` and the scripts in bench/ measure with."""
