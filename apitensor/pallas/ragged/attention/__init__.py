"""Attention within each sequence, in plain Pallas. Three kernels share `mainloop`, and `tiling` chooses their sizes."""
