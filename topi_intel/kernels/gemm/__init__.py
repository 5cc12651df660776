"""The tiled product behind convolutions and matrix products: a schedule for the vector units, and one for XMX."""
