"""One module per operator family: each allocates outputs and calls the C++ operator."""
