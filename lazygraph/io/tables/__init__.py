"""Tables in files and DataFrames, with labels or with a structure in each row. It may import `formats`."""
