"""The calls into csrc and Triton, and the choice of back end. It knows no model and no file format."""
