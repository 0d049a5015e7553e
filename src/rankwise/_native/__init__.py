"""C++ that is compiled against the installed torch on first use, and the driver that builds it."""
