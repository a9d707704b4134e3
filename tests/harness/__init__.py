"""Real kernels, the test cluster and a browser, as the tests drive them."""
