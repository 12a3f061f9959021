"""One module per wire format. `registry` lists them."""
